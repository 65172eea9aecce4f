"""The interfaces through which stages use models. None of them exposes an `nn.Module`."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import compress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

from .options import AdamWOptions
from .reward_text import Ids, RewardEncoder

if TYPE_CHECKING:
    import torch
    from torch import Tensor


class TokenLoss(Protocol):
    """A loss that is a sum over tokens, so that it can be computed for a few tokens at a time."""

    @property
    def entropy_weight(self) -> float:
        """The loss also has minus this times the entropy at each token, which `__call__` leaves out."""

    def __call__(self, logprobs: "Tensor", tokens: "Tensor", /) -> "Tensor":
        """Return some tokens' part of the loss. `tokens` holds their indices among the batch's tokens."""

    def to(self, device: "torch.device") -> "TokenLoss":
        """Return the same loss, with its tensors on that device."""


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
    """A training example for a reward model.

    It is one rollout with its label, or a right rollout and a wrong one for the same prompt.
    """

    ids: Ids
    correct: float  # A soft label lies between 0 and 1. For a pair, it says how sure the order is.
    rejected_ids: Ids | None = None


class Request(NamedTuple):
    """A request for one rollout, with the seed of its random draws."""

    prompt_ids: Sequence[int]
    seed: int
    max_new_tokens: int | None = None  # This rollout's own limit. None uses that of `Decoding`.


class Truncation(NamedTuple):
    """Which of the likeliest tokens may be sampled. The limits apply in this order, as they do in vLLM."""

    min_p: float = 0.0
    top_k: int = 0
    top_p: float = 1.0


@dataclass(frozen=True)
class Decoding:
    """The sampling settings that all requests of a batch share."""

    max_new_tokens: int
    temperature: float  # 0 is greedy.
    eos_ids: tuple[int, ...]
    truncation: Truncation | None = None  # A completion's log-probs are those of the truncated distribution.
    stop: tuple[str, ...] = ()
    decode: Callable[[Sequence[int]], str] | None = field(default=None, repr=False)  # `stop` needs it.

    def is_ended(self, ids: Sequence[int]) -> bool:
        """Say whether the last of these sampled tokens is an EOS, or completes a stop string."""
        if ids[-1] in self.eos_ids or not (self.stop and self.decode):
            return ids[-1] in self.eos_ids
        # A token has at least one byte. One more is decoded, as a tokenizer may drop a space at the start.
        recent = self.decode(ids[-1 - max(len(text.encode()) for text in self.stop) :])
        return any(text in recent for text in self.stop)

    def completion(self, ids: list[int], logprobs: list[float]) -> "Completion":
        """Return these sampled tokens as a completion, with the reason for which it ended."""
        return Completion(ids, logprobs, "stop" if self.is_ended(ids) else "length")


class Completion(NamedTuple):
    """The tokens that were sampled for one request, with the sampler's log-prob of each."""

    ids: list[int]  # They include the EOS, if one ended the rollout.
    logprobs: list[float]  # At the sampling temperature, or at 1 when greedy.
    finish_reason: Literal["stop", "length"]


class Sampler(Protocol):
    """Generates rollouts with the weights of its last sync."""

    def sync(self, digest: str) -> None:
        """Wake up, and take the learner's current weights, whose digest is given."""

    def weights_digest(self) -> str | None:
        """Return the digest of the last completed sync, or None if the sampler needs a sync."""

    def sample(self, requests: Sequence[Request], decoding: Decoding) -> list[Completion]:
        """Return one completion for each request, in the same order."""


class Reference(Protocol):
    """A model that gives log-probs, which is all that the reference policy has to do."""

    def logprobs(
        self,
        episodes: Sequence[Episode],
        temperature: float,
        token_budget: int,
        truncation: Truncation | None = None,
    ) -> "Tensor":
        """Return a flat CPU tensor with a log-prob for each counted token, episode after episode."""


class Learner(Reference, Protocol):
    """A model that is being trained, together with its optimizer."""

    steps_begun: int  # While this number stays the same, so do the weights and the optimizer's state.

    @property
    def has_critic(self) -> bool:
        """Whether `critic` has already built the critic."""

    def critic(self) -> "Learner":
        """Return PPO's critic, which is built on first use. It gives values in place of log-probs."""

    def backward(
        self, episodes: Sequence[Episode], loss: TokenLoss, temperature: float, token_budget: int
    ) -> "Tensor":
        """Compute the batch's gradient. Return the log-probs, laid out as in `Reference.logprobs`."""

    def step(self, optimizer: AdamWOptions, learning_rate: float) -> float:
        """Apply the gradient, unless it is not finite. Return its norm before clipping."""

    def weights_digest(self) -> str:
        """Return a digest that identifies the current weights."""

    def save_weights(self, folder: Path) -> None:
        """Save a Hugging Face model folder, or only the trainable weights for LoRA and for a critic."""

    def save_optimizer(self, folder: Path) -> None:
        """Write the optimizer's state into the folder."""

    def reset_optimizer(self) -> None:
        """Discard the optimizer's moments and step counts, and keep the weights."""


MakeCritic = Callable[[], Learner] | None  # None for a learner that has no critic.


class WithCritic:
    """A mixin that implements `has_critic` and `critic` for a `Learner`."""

    def __init__(self, make_critic: MakeCritic) -> None:
        self._make_critic = make_critic
        self._critic: Learner | None = None

    @property
    def has_critic(self) -> bool:
        """Whether `critic` has already built the critic."""
        return self._critic is not None

    def critic(self) -> Learner:
        """Return PPO's critic, which is built on first use."""
        if self._critic is None:
            assert self._make_critic is not None
            self._critic = self._make_critic()
        return self._critic


class ScoringModel(Protocol):
    """The learned reward model, or a frozen classifier."""

    @property
    def encoder(self) -> RewardEncoder:
        """The encoder that turns a prompt and a completion into this model's token ids."""

    def score(self, sequences: Sequence[Ids], token_budget: int) -> list[float]:
        """Return one score for each sequence. A higher score means a better rollout."""

    def fit(
        self,
        batches: Iterable[Sequence[Example]],
        learning_rate: float,
        token_budget: int,
        decay_steps: int | None = None,
        head_factor: float = 1.0,
    ) -> list[tuple[float, float]]:
        """Take one optimizer step for each batch. Return each step's loss and gradient norm.

        With `decay_steps`, the learning rate falls in a straight line, to 0 after that many steps. The score
        head's rate is `head_factor` times that of the rest.
        """

    def save(self, folder: Path) -> None:
        """Save the model and its tokenizer, or only the trainable weights with LoRA."""


class FitsInBatches:
    """The training loop of a `ScoringModel`. Only one batch at a time is read, or sent to the ranks."""

    def fit(
        self: Any,
        batches: Iterable[Sequence[Example]],
        learning_rate: float,
        token_budget: int,
        decay_steps: int | None = None,
        head_factor: float = 1.0,
    ) -> list[tuple[float, float]]:
        """Take one step of a fresh AdamW for each batch. Return each step's loss and gradient norm."""
        self.begin_fit(head_factor)
        steps = [
            self.fit_batch(batch, learning_rate * (1 - done / (decay_steps or math.inf)), token_budget)
            for done, batch in enumerate(batches)
        ]
        self.end_fit()
        return steps
