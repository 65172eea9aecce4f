"""What stages may ask of a model. Nothing here hands out an `nn.Module`."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

from .options import AdamWOptions
from .reward_text import Ids, RewardEncoder

if TYPE_CHECKING:
    import torch
    from torch import Tensor


class TokenLoss(Protocol):
    def __call__(self, logprobs: "Tensor", tokens: "Tensor", /) -> "Tensor":
        """Some tokens' share of the loss, from their log-probs and their places among the batch's tokens."""

    def to(self, device: "torch.device") -> "TokenLoss":
        """The same loss, with its tensors on that device."""


class Episode(NamedTuple):
    """The tokens of one rollout. A model returns a log-prob for each token that the mask counts."""

    prompt_ids: Sequence[int]
    completion_ids: Sequence[int]
    loss_mask: Sequence[bool] | None = None  # None counts every token.

    def counted(self, values: Sequence[int]) -> Sequence[int]:
        """Keep the values, one for each completion token, that the mask counts."""
        return values if self.loss_mask is None else list(compress(values, self.loss_mask))

    @property
    def length(self) -> int:
        """How many tokens the mask counts."""
        return len(self.counted(self.completion_ids))


class Example(NamedTuple):
    """One output and its verdict, or a right output and a wrong one to the same prompt."""

    ids: Ids
    correct: float  # A soft label lies between 0 and 1.
    rejected_ids: Ids | None = None


class Request(NamedTuple):
    prompt_ids: Sequence[int]
    seed: int
    max_new_tokens: int | None = None  # Where it has fewer left than the others.


@dataclass(frozen=True)
class Decoding:
    max_new_tokens: int
    temperature: float  # 0 is greedy.
    eos_ids: tuple[int, ...]


class Completion(NamedTuple):
    ids: list[int]  # With the EOS that ended it.
    logprobs: list[float]  # At the sampling temperature, or at 1 when greedy.
    finish_reason: Literal["stop", "length"]


class Sampler(Protocol):
    def sync(self, digest: str) -> None:
        """Wake up, and take the learner's current weights, whose digest is given."""

    def weights_digest(self) -> str | None:
        """The digest of the last sync that completed."""

    def sample(self, requests: Sequence[Request], decoding: Decoding) -> list[Completion]: ...


class Reference(Protocol):
    def logprobs(self, episodes: Sequence[Episode], temperature: float, token_budget: int) -> "Tensor":
        """One per completion token, episode after episode, on the CPU."""


class Learner(Reference, Protocol):
    steps_begun: int  # While this number stays the same, so do the weights and the optimizer's state.

    @property
    def has_critic(self) -> bool: ...

    def critic(self) -> "Learner":
        """PPO's, made on first use. It has values where the policy has log-probs."""

    def backward(
        self, episodes: Sequence[Episode], loss: TokenLoss, temperature: float, token_budget: int
    ) -> "Tensor":
        """Compute the batch's gradient. Returns the log-probs, laid out as `Reference.logprobs` does."""

    def step(self, optimizer: AdamWOptions, learning_rate: float) -> float:
        """Apply the gradient, unless it is not finite. Returns its norm before clipping."""

    def weights_digest(self) -> str: ...

    def save_weights(self, folder: Path) -> None:
        """As a Hugging Face model folder, or with LoRA and for a critic, the trainable weights alone."""

    def save_optimizer(self, folder: Path) -> None: ...

    def reset_optimizer(self) -> None: ...


MakeCritic = Callable[[], Learner] | None  # None for a learner that has no critic.


class WithCritic:
    """The critic's part of `Learner`."""

    def __init__(self, make_critic: MakeCritic) -> None:
        self._make_critic = make_critic
        self._critic: Learner | None = None

    @property
    def has_critic(self) -> bool:
        return self._critic is not None

    def critic(self) -> Learner:
        if self._critic is None:
            assert self._make_critic is not None
            self._critic = self._make_critic()
        return self._critic


class ScoringModel(Protocol):
    """The learned reward model, or a frozen classifier."""

    @property
    def encoder(self) -> RewardEncoder: ...

    def score(self, sequences: Sequence[Ids], token_budget: int) -> list[float]: ...

    def fit(
        self, batches: Iterable[Sequence[Example]], learning_rate: float, token_budget: int
    ) -> list[tuple[float, float]]: ...

    def save(self, folder: Path) -> None: ...


class FitsInBatches:
    """The training loop of a `ScoringModel`. Only one batch at a time is read, or sent to the ranks."""

    def fit(
        self: Any, batches: Iterable[Sequence[Example]], learning_rate: float, token_budget: int
    ) -> list[tuple[float, float]]:
        """Take one step of a fresh AdamW for each batch. Return each step's loss and gradient norm."""
        self.begin_fit(learning_rate)
        steps = [self.fit_batch(batch, token_budget) for batch in batches]
        self.end_fit()
        return steps
