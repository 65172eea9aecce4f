"""Which stored files make up each of a run's models."""

from pathlib import Path

from ...storage import PINNED_MODELS, Address, Artifact, PrunedError, RunFolder
from ..config import Lora
from ..engines.models.loading import ModelSource
from ..engines.options import LoraOptions
from ..engines.specs import PolicySpec, RewardModelSpec


class ModelSpecs:
    """Makes the specs from which a host builds the run's models.

    Files are checked against their hashes here, once, however many ranks then read them.
    """

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._pinned = folder.require(PINNED_MODELS)

    def _source(self, artifact: Artifact, role: str) -> ModelSource:
        # A run begun with version 1 of `model` keeps its choice of attention, so that its updates repeat.
        forces_softcap = self._pinned.manifest.stage_version > 1
        if artifact.has_folder(role):
            return ModelSource(str(artifact.folder(role)), None, forces_softcap)
        (row,) = (row for row in artifact.rows("sources") if row["role"] == role)
        return ModelSource(row["name"], row["revision"], forces_softcap)

    def _lora(self, role: str, pinned: Artifact | None = None) -> LoraOptions | None:
        settings = (pinned or self._pinned).manifest.settings["lora"].get(role)
        return None if settings is None else Lora.model_validate(settings).to(LoraOptions)

    def policy(self, artifact: Artifact) -> PolicySpec:
        """Return the spec of the policy that `artifact` stores. With LoRA, its base is the pinned model."""
        if (lora := self._lora("policy")) is None:
            return PolicySpec(self._source(artifact, "policy"))
        trained = None if artifact.address == PINNED_MODELS else artifact.folder("policy")
        return PolicySpec(self._source(self._pinned, "policy"), self._pinned.manifest.seed, lora, trained)

    def _starting(self) -> Artifact:
        return self._folder.find(Address(0, None, "sft")) or self._pinned

    def critic(self, artifact: Artifact) -> PolicySpec:
        """Return the spec of the critic that `artifact` stores, or of a new one if it stores none."""
        starting = self.policy(self._starting())
        trained = artifact.folder("critic") if artifact.has_folder("critic") else None
        return starting._replace(is_critic=True, trained_critic=trained)

    def optimizer(self, artifact: Artifact, name: str = "optimizer") -> Path | None:
        """Return the folder or file with the optimizer's state, or None if the artifact stores none."""
        if artifact.has_folder(name):
            return artifact.folder(name)
        return (
            artifact.file(f"{name}.safetensors") if f"{name}.safetensors" in artifact.manifest.files else None
        )

    def _holder(self, pinned: Artifact, role: str) -> Artifact:
        """Return the artifact that pinned a role's model: `pinned` itself, or one before it."""
        while not any(row["role"] == role for row in pinned.rows("sources")):
            pinned = self._folder.input_of(pinned, "previous")
        return pinned

    def _scoring_model(self, weights: ModelSource, pinned: Artifact, role: str) -> RewardModelSpec:
        # The tokenizer is always the pinned one. One that is saved after use keeps its last call's options.
        tokenizer = self._source(self._holder(pinned, role), role)
        rewarded_class = pinned.summary["rewarded_classes"].get(role, 0)
        return RewardModelSpec(weights, tokenizer, rewarded_class, self._pinned.manifest.seed)

    def classifier(self, role: str, pinned: Artifact | None) -> RewardModelSpec:
        """Return the spec of the frozen classifier that is pinned as `role` (`classifier_COLUMN`)."""
        holder = self._holder(pinned or self._pinned, role)
        return self._scoring_model(self._source(holder, role), holder, role)._replace(is_frozen=True)

    def reward_model(self, artifact: Artifact) -> RewardModelSpec:
        """Return the spec of a trained reward model, or of the model that the first one starts from."""
        while artifact.address.facts.trains_reward_model and not artifact.has_folder("reward_model"):
            artifact = self._folder.input_of(artifact, "reward_model")  # That round kept the old model.
        if artifact.is_pruned:
            raise PrunedError(
                f"The reward model of {artifact.address} was deleted by `prune --reward-models`. "
                "Start from a round whose model was kept, or fork at that address to train it again."
            )
        base = artifact
        while base.address.facts.trains_reward_model:
            base = self._folder.input_of(base, "reward_model")
        pinned = base if base.address.facts.pins_inputs else self._pinned
        role = "reward_model" if "reward_model" in pinned.summary["rewarded_classes"] else "policy"
        if role == "reward_model":
            base = self._holder(pinned, role)
        elif not base.address.facts.holds_policy:  # It joined the run later, and starts from the policy.
            base = self._pinned if self._lora("policy") else self._starting()
        is_trained, lora = artifact.address.facts.trains_reward_model, self._lora("reward_model", pinned)
        if lora is None and is_trained:
            return self._scoring_model(self._source(artifact, "reward_model"), pinned, role)
        trained = artifact.folder("reward_model") if is_trained else None
        spec = self._scoring_model(self._source(base, role), pinned, role)
        return spec._replace(lora=lora, trained_adapters=trained)
