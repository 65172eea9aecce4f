"""Which stored files make up each of a run's models."""

from pathlib import Path

from ...storage import PINNED_MODELS, Address, Artifact, RunFolder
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

    def _lora(self, role: str) -> LoraOptions | None:
        settings = self._pinned.manifest.settings["lora"].get(role)
        return None if settings is None else Lora.model_validate(settings).to(LoraOptions)

    def policy(self, artifact: Artifact) -> PolicySpec:
        """Return the spec of the policy that `artifact` stores. With LoRA, its base is the pinned model."""
        if (lora := self._lora("policy")) is None:
            return PolicySpec(self._source(artifact, "policy"))
        trained = None if artifact.address == PINNED_MODELS else artifact.folder("policy")
        return PolicySpec(self._source(self._pinned, "policy"), self._pinned.manifest.seed, lora, trained)

    def critic(self, artifact: Artifact) -> PolicySpec:
        """Return the spec of the critic that `artifact` stores, or of a new one if it stores none."""
        starting = self.policy(self._folder.find(Address(0, None, "sft")) or self._pinned)
        trained = artifact.folder("critic") if artifact.has_folder("critic") else None
        return starting._replace(is_critic=True, trained_critic=trained)

    def optimizer(self, artifact: Artifact, name: str = "optimizer") -> Path | None:
        """Return the folder or file with the optimizer's state, or None if the artifact stores none."""
        if artifact.has_folder(name):
            return artifact.folder(name)
        return (
            artifact.file(f"{name}.safetensors") if f"{name}.safetensors" in artifact.manifest.files else None
        )

    def _scoring_model(self, weights: ModelSource, role: str) -> RewardModelSpec:
        # The tokenizer is always the pinned one. One that is saved after use keeps its last call's options.
        rewarded_class = self._pinned.summary["rewarded_classes"].get(role, 0)
        return RewardModelSpec(
            weights, self._source(self._pinned, role), rewarded_class, self._pinned.manifest.seed
        )

    def classifier(self, role: str) -> RewardModelSpec:
        """Return the spec of the frozen classifier that was pinned as `role` (`classifier_COLUMN`)."""
        return self._scoring_model(self._source(self._pinned, role), role)._replace(is_frozen=True)

    def reward_model(self, artifact: Artifact) -> RewardModelSpec:
        """Return the spec of a trained reward model, or of the model that the first one starts from."""
        while artifact.address.facts.trains_reward_model and not artifact.has_folder("reward_model"):
            artifact = self._folder.input_of(artifact, "reward_model")  # That round kept the old model.
        role = "reward_model" if "reward_model" in self._pinned.summary["rewarded_classes"] else "policy"
        is_trained, lora = artifact.address.facts.trains_reward_model, self._lora("reward_model")
        if lora is None:
            return self._scoring_model(self._source(artifact, "reward_model" if is_trained else role), role)
        first = self._folder.find(Address(0, None, "reward_train"))
        base = self._folder.input_of(first, "reward_model") if is_trained and first else artifact
        trained = artifact.folder("reward_model") if is_trained else None
        return self._scoring_model(self._source(base, role), role)._replace(
            lora=lora, trained_adapters=trained
        )
