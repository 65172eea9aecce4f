"""The services that a stage may ask for. A stage asks for a model by the artifact that defines it."""

from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple, Protocol, TypeVar

from ...storage import Address, Artifact
from ...storage.labelling import Import
from ..algorithms.streaks import Streak
from ..engines.protocols import Completion, Decoding, Learner, Reference, Request, ScoringModel

T = TypeVar("T")


class WithModels(Protocol):
    """The function through which a stage reaches the thread that computes with models."""

    def __call__(self, work: Callable[[], T], /) -> T:
        """Do the work there, and return its result. Only a stage's first call may use the policy."""


class PolicySampler(Protocol):
    """Samples from any of the run's policies."""

    @property
    def engine(self) -> str:
        """The name of the engine that samples: `torch` or `vllm`."""

    def complete(
        self, address: Address, policy: Artifact, requests: list[Request], decoding: Decoding, is_frozen: bool
    ) -> tuple[list[Completion], str | None]:
        """Return the completions for the stage at `address`, and the digest of the weights that made them.

        With `is_frozen`, it samples from a copy that is never trained. Offline methods sample so from the
        starting policy.
        """


class Policies(Protocol):
    """Provides the policy with its optimizer, and the reference."""

    trusts_digests: bool  # False in an audit of weights that repeat only up to rounding.

    @property
    def precision(self) -> str:
        """The precision of the models' matrix products."""

    def learner(self, policy: Artifact, *, to_train: bool = False, needs_room: bool = True) -> Learner:
        """Return the learner that holds this policy.

        With `to_train`, the stage will train it, and the result is the policy of the stage's own artifact.
        With `needs_room`, a sampler on the same device is first sent to sleep.
        """

    def digest_behind(self, rollouts: Artifact) -> str:
        """Return the recorded digest of the policy that should have sampled these rollouts."""

    def reference(self, reference: Artifact) -> Reference:
        """Return the frozen policy of round 0, or the one that a `reset_reference` artifact points to."""

    def starting(self, policy: Artifact) -> Reference:
        """Return a frozen copy of the policy of round 0."""


class RewardModels(Protocol):
    """Provides the run's reward model, and its frozen classifiers."""

    def learned(self, artifact: Artifact, *, to_train: bool = False) -> ScoringModel:
        """Return a trained reward model, or the pretrained model that the first one starts from."""

    def classifier(self, column: str, pinned: Artifact | None) -> ScoringModel:
        """Return the frozen model of the reward with this score column. None stands for round 0's pins."""


class History(Protocol):
    """Adds up an artifact and all those before it, which its input `previous` leads to."""

    def streaks(self, newest: Artifact | None) -> Mapping[str, Streak]:
        """Return each prompt's streak of equal rewards, by its id, from `curriculum` artifacts."""

    def model_scores(self, newest: Artifact | None) -> Mapping[str, float]:
        """Return what models have scored in `score` artifacts, under the keys of `stored_model_scores`."""


class Correction(NamedTuple):
    """The label that was last imported for a text, and the round in which it joined the run."""

    label: float
    round: int


Corrections = Mapping[tuple[str, str], Correction]  # By prompt id and text.


class Labelling(Protocol):
    """Provides what the run's judge has been asked, and the labels that people have imported."""

    def questions(self, newest: Artifact | None) -> Collection[str]:
        """Return the questions of a `label` artifact and of all those before it that had its judge."""

    def imports(self, round: int) -> list[Import]:
        """Return the files of labels that join the run at the start of a round."""

    def corrections(self, round: int) -> Corrections:
        """Return the labels of rollouts that have been imported up to the start of a round."""
