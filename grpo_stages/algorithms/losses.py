"""Policy losses. Every tensor has one entry per completion token of the batch, output after output.

Each token's share of the batch mean is fixed beforehand, in `weights`, so the losses of any split into
micro-batches add up to the same total.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

MAX_LOG_RATIO = 20.0  # exp overflows float32 at 88, and the gradient norm squares it.
MAX_IMPORTANCE_WEIGHT = 2.0


def per_output_mean_weights(lengths: Sequence[int], outputs: int | None = None) -> Tensor:
    """1 / (outputs * |o_i|): the mean over groups of equal size, their outputs, and each output's tokens."""
    counts = torch.tensor(lengths)
    return (1.0 / ((outputs or len(lengths)) * counts)).repeat_interleave(counts)


def probability_ratio(logprobs: Tensor, old_logprobs: Tensor) -> Tensor:
    return (logprobs - old_logprobs).clamp(max=MAX_LOG_RATIO).exp()


def clipped_surrogate(ratio: Tensor, advantages: Tensor, clip: float) -> Tensor:
    return torch.minimum(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages)


def kl_estimate(logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    """u - log u - 1 with u = π_ref / π_θ (equation 4)."""
    log_u = (reference_logprobs - logprobs).clamp(max=MAX_LOG_RATIO)
    return torch.expm1(log_u) - log_u


def truncated_importance_weights(old_logprobs: Tensor, sampler_logprobs: Tensor) -> Tensor:
    """min(π_old / π_sampler, 2), which corrects for a sampler whose numerics differ from the learner's."""
    return probability_ratio(old_logprobs, sampler_logprobs).clamp(max=MAX_IMPORTANCE_WEIGHT)


@dataclass(frozen=True)
class GrpoLoss:
    """Minus the GRPO objective (equation 3)."""

    weights: Tensor
    advantages: Tensor
    reference_logprobs: Tensor | None  # None where there is no KL term.
    sampler_logprobs: Tensor
    old_logprobs: Tensor | None  # None in a batch's first update, where π_old is π_θ.
    clip: float
    kl_coef: float

    def _old(self, logprobs: Tensor, tokens: Tensor | slice) -> Tensor:
        return logprobs.detach() if self.old_logprobs is None else self.old_logprobs[tokens]

    def __call__(self, logprobs: Tensor, tokens: Tensor | slice = slice(None)) -> Tensor:
        old_logprobs = self._old(logprobs, tokens)
        ratio = probability_ratio(logprobs, old_logprobs)
        surrogate = clipped_surrogate(ratio, self.advantages[tokens], self.clip)
        kl = (
            0.0 if self.reference_logprobs is None else kl_estimate(logprobs, self.reference_logprobs[tokens])
        )
        importance = truncated_importance_weights(old_logprobs, self.sampler_logprobs[tokens])
        return -(self.weights[tokens] * importance * (surrogate - self.kl_coef * kl)).sum()

    def metrics(self, logprobs: Tensor) -> dict[str, float | None]:
        old_logprobs = self._old(logprobs, slice(None))
        ratio = probability_ratio(logprobs, old_logprobs)
        clipped = clipped_surrogate(ratio, self.advantages, self.clip) < ratio * self.advantages
        gap = (old_logprobs - self.sampler_logprobs).abs()
        kl = None if self.reference_logprobs is None else kl_estimate(logprobs, self.reference_logprobs)
        return {
            "loss": self(logprobs).item(),
            "kl": None if kl is None else (self.weights * kl).sum().item(),
            "clip_fraction": clipped.double().mean().item(),
            "logprob_gap": gap.mean().item(),
            "logprob_gap_max": gap.max().item(),
        }


@dataclass(frozen=True)
class SftLoss:
    weights: Tensor

    def __call__(self, logprobs: Tensor, tokens: Tensor | slice = slice(None)) -> Tensor:
        return -(self.weights[tokens] * logprobs).sum()
