"""The reward models in memory, as a cache. Any of them can be loaded again from the run folder."""

from ...storage import Artifact
from ..engines.protocols import ScoringModel
from .hosting import Hosting


class RewardModelCache:
    """The `RewardModels` service. It keeps one learned reward model, and every classifier."""

    def __init__(self, hosting: Hosting) -> None:
        self._hosting = hosting
        self._learned: ScoringModel | None = None
        self._equals: tuple[str, bool] | None = None  # The id of its artifact, and whether it is frozen.
        self._classifiers: dict[str, ScoringModel] = {}
        self._pinned_by: str | None = None  # The id of the artifact that pinned the classifiers.
        self.is_in_training = False  # It becomes the running stage's artifact at the commit.

    def classifier(self, column: str, pinned: Artifact | None) -> ScoringModel:
        """Return the frozen model of the reward with this score column. None stands for round 0's pins."""
        host = self._hosting.host
        host.make_room()
        if self._pinned_by != (pinned_by := pinned.id if pinned else None):
            self._classifiers, self._pinned_by = {}, pinned_by
        if column not in self._classifiers:
            spec = self._hosting.specs.classifier(f"classifier_{column}", pinned)
            self._classifiers[column] = host.reward_model(spec)
        return self._classifiers[column]

    def learned(self, artifact: Artifact, *, to_train: bool = False) -> ScoringModel:
        """Return a trained reward model, or the pretrained model that the first one starts from."""
        self._hosting.host.make_room()
        # Frozen in bfloat16, it takes half the memory. That is worth loading it again in each round.
        is_frozen = not to_train and self._hosting.precision == "bfloat16"
        if self._learned is None or self._equals != (artifact.id, is_frozen):
            self._learned = None  # The old model is freed before the new one is loaded.
            spec = self._hosting.specs.reward_model(artifact)._replace(is_frozen=is_frozen)
            self._learned = self._hosting.host.reward_model(spec)
        self._equals, self.is_in_training = None if to_train else (artifact.id, is_frozen), to_train
        return self._learned

    def committed(self, artifact: Artifact) -> None:
        """Note that any model which the stage trained is now this artifact, unless it was rejected."""
        if self.is_in_training:
            self._equals = None if artifact.summary["rejected"] else (artifact.id, False)
            self.is_in_training = False

    def unload(self) -> None:
        """Unload every reward model."""
        self._learned, self._classifiers = None, {}
