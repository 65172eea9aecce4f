"""Loading a run's models from the artifacts that store them."""

from typing import Any

from grpo_flow.grpo_stages.config import Lora
from grpo_flow.grpo_stages.engines import adapters
from grpo_flow.grpo_stages.engines.causal_model import CausalModel
from grpo_flow.grpo_stages.engines.compute import Compute
from grpo_flow.grpo_stages.engines.critic import ValueModel
from grpo_flow.grpo_stages.engines.learner import TorchLearner
from grpo_flow.grpo_stages.engines.loading import (
    ModelSource,
    load_causal_model,
    load_score_model,
    load_tokenizer,
)
from grpo_flow.grpo_stages.engines.reward_model import RewardModel
from grpo_flow.storage.address import Address
from grpo_flow.storage.artifact import Artifact
from grpo_flow.storage.run_folder import RunFolder


class ModelStore:
    def __init__(self, folder: RunFolder, compute: Compute) -> None:
        self._folder = folder
        self._compute = compute
        self._pinned = folder.require(Address(0, None, "model"))

    def _source(self, artifact: Artifact, role: str) -> ModelSource:
        if artifact.has_folder(role):
            return ModelSource(str(artifact.folder(role)))
        (row,) = (row for row in artifact.rows("sources") if row["role"] == role)
        return ModelSource(row["name"], row["revision"])

    def _lora(self, role: str) -> Lora | None:
        settings = self._pinned.manifest.settings["lora"].get(role)
        return None if settings is None else Lora.model_validate(settings)

    def _causal(self, artifact: Artifact, beside: CausalModel | None) -> tuple[Any, Any]:
        """The module, and peft's wrapper of it if it is adapted."""
        if (lora := self._lora("policy")) is None:
            return load_causal_model(self._source(artifact, "policy")), None
        module = load_causal_model(self._source(self._pinned, "policy"))
        wrapper = adapters.add_adapters(module, lora, self._pinned.manifest.seed)
        if artifact.address.stage != "model":
            adapters.load_trainable(module, artifact.folder("policy"))
        if beside is not None:
            adapters.share_frozen_weights(module, beside.module)
        return module, wrapper

    def policy(self, artifact: Artifact, beside: CausalModel | None = None) -> CausalModel:
        """With LoRA it shares its base with the model that it stands `beside`."""
        module, wrapper = self._causal(artifact, beside)
        return CausalModel(module, self._compute, wrapper)

    def learner(self, artifact: Artifact, model: CausalModel) -> TorchLearner:
        is_checkpoint = artifact.address.stage == "checkpoint"
        has_critic = is_checkpoint and artifact.has_folder("critic")

        def critic() -> TorchLearner:
            starting = self._folder.find(Address(0, None, "sft")) or self._pinned
            module, wrapper = self._causal(starting, model)
            values = ValueModel(module, self._compute, wrapper)
            if has_critic:
                adapters.load_trainable(module, artifact.folder("critic"))
            return TorchLearner(values, artifact.file("critic/optimizer.safetensors") if has_critic else None)

        learner = TorchLearner(
            model, artifact.file("optimizer.safetensors") if is_checkpoint else None, critic
        )
        if has_critic:
            learner.critic()  # Now, for a checkpoint in mid-round does not stay.
        return learner

    def _scoring_model(self, weights: ModelSource, role: str, lora: Lora | None = None) -> RewardModel:
        # Always the pinned one: a tokenizer saves its last call's options, and a reloaded one differs.
        tokenizer = load_tokenizer(self._source(self._pinned, role))
        module = load_score_model(weights, self._pinned.manifest.seed)
        if lora is not None:
            adapters.add_adapters(module, lora, self._pinned.manifest.seed)
        return RewardModel(
            module, tokenizer, self._compute, self._pinned.summary["rewarded_classes"].get(role, 0)
        )

    def classifier(self, role: str) -> RewardModel:
        return self._scoring_model(self._source(self._pinned, role), role)

    def reward_model(self, artifact: Artifact) -> RewardModel:
        """`artifact` is a trained reward model, or the pretrained model that the first one starts from."""
        while artifact.address.stage == "reward_train" and not artifact.has_folder("reward_model"):
            artifact = self._folder.input_of(artifact, "reward_model")  # That round kept the old model.
        role = "reward_model" if "reward_model" in self._pinned.summary["rewarded_classes"] else "policy"
        is_trained, lora = artifact.address.stage == "reward_train", self._lora("reward_model")
        if lora is None:
            return self._scoring_model(self._source(artifact, "reward_model" if is_trained else role), role)
        first = self._folder.find(Address(0, None, "reward_train"))
        base = self._folder.input_of(first, "reward_model") if is_trained and first else artifact
        model = self._scoring_model(self._source(base, role), role, lora)
        if is_trained:
            model.load_adapters(artifact.folder("reward_model"))
        return model
