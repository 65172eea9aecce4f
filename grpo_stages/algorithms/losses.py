"""Policy losses. Every tensor has one entry per completion token of the batch, output after output.

Each token's share of the batch mean is fixed beforehand, in `weights`, so the losses of any split into
micro-batches add up to the same total. A loss that is not such a sum is not `by_token`: it is
differentiated on the whole batch's log-probs, and that gradient is sent back through the model.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import torch
from torch import Tensor
from torch.nn import functional

MAX_LOG_RATIO = 20.0  # exp overflows float32 at 88, and the gradient norm squares it.
MAX_IMPORTANCE_WEIGHT = 2.0


def per_output_mean_weights(lengths: Sequence[int], outputs: int | None = None) -> Tensor:
    """1 / (outputs * |o_i|): the mean over groups of equal size, their outputs, and each output's tokens."""
    counts = torch.tensor(lengths)
    return (1.0 / ((outputs or len(lengths)) * counts)).repeat_interleave(counts)


def token_weights(lengths: Sequence[int], outputs: int, denominator: str, max_new_tokens: int) -> Tensor:
    """`outputs` also counts those that are left out for having no gradient."""
    if denominator == "output":
        return per_output_mean_weights(lengths, outputs)
    total = outputs * max_new_tokens if denominator == "constant" else sum(lengths)
    return torch.full((sum(lengths),), 1 / total)


def probability_ratio(logprobs: Tensor, old_logprobs: Tensor) -> Tensor:
    return (logprobs - old_logprobs).clamp(max=MAX_LOG_RATIO).exp()


def clipped_surrogate(
    ratio: Tensor, advantages: Tensor, clip: float, clip_high: float | None = None
) -> Tensor:
    return torch.minimum(ratio * advantages, ratio.clamp(1 - clip, 1 + (clip_high or clip)) * advantages)


def kl_estimate(logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    """u - log u - 1 with u = π_ref / π_θ (equation 4)."""
    log_u = (reference_logprobs - logprobs).clamp(max=MAX_LOG_RATIO)
    return torch.expm1(log_u) - log_u


def truncated_importance_weights(old_logprobs: Tensor, sampler_logprobs: Tensor) -> Tensor:
    """min(π_old / π_sampler, 2), which corrects for a sampler whose numerics differ from the learner's."""
    return probability_ratio(old_logprobs, sampler_logprobs).clamp(max=MAX_IMPORTANCE_WEIGHT)


Tokens = Tensor | slice
ALL = slice(None)


@dataclass(frozen=True)
class _Loss:
    def to(self, device: torch.device) -> Self:
        """The same loss, with its tensors on that device."""
        tensors = {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}
        return replace(self, **{name: value.to(device, non_blocking=True) for name, value in tensors.items()})


@dataclass(frozen=True)
class GrpoLoss(_Loss):
    """Minus the GRPO objective (equation 3). The other methods change its `gain`, or the whole."""

    by_token: ClassVar[bool] = True

    weights: Tensor
    advantages: Tensor
    reference_logprobs: Tensor | None  # None where no reference ran.
    sampler_logprobs: Tensor | None  # None for outputs that are not the live policy's.
    old_logprobs: Tensor | None  # None in a batch's first update, where π_old is π_θ.
    clip: float
    kl_coef: float
    clip_high: float | None = None
    penalty: str = "paper"  # Or corrected, to_old or none.
    beta: float = 0.1
    lengths: Sequence[int] = ()  # Of each output.
    groups: Sequence[int] = ()  # The number of each output's group, or pair.

    def _old(self, logprobs: Tensor, tokens: Tokens = ALL) -> Tensor:
        return logprobs.detach() if self.old_logprobs is None else self.old_logprobs[tokens]

    def _by_output(self, values: Tensor) -> Tensor:
        return torch.stack([output.sum() for output in values.split(list(self.lengths))])

    def _output_advantages(self) -> Tensor:
        return self._by_output(self.advantages) / torch.tensor(self.lengths)

    def _penalty(self, logprobs: Tensor, tokens: Tokens = ALL) -> Tensor | float:
        if self.penalty == "to_old":  # KL(π_old ‖ π_θ), from samples of π_old.
            return self.kl_coef * kl_estimate(self._old(logprobs, tokens), logprobs)
        if self.penalty == "none" or self.reference_logprobs is None:
            return 0.0
        kl = kl_estimate(logprobs, self.reference_logprobs[tokens])
        # Times the ratio, its gradient is that of KL(π_θ ‖ π_ref), and not of the reverse.
        return self.kl_coef * (
            kl * self._token_ratio(logprobs, tokens) if self.penalty == "corrected" else kl
        )

    def _token_ratio(self, logprobs: Tensor, tokens: Tokens = ALL) -> Tensor:
        return probability_ratio(logprobs, self._old(logprobs, tokens))

    def ratio(self, logprobs: Tensor, tokens: Tokens = ALL) -> Tensor:
        return self._token_ratio(logprobs, tokens)

    def gain(self, logprobs: Tensor, tokens: Tokens = ALL) -> Tensor:
        return clipped_surrogate(
            self.ratio(logprobs, tokens), self.advantages[tokens], self.clip, self.clip_high
        )

    def __call__(self, logprobs: Tensor, tokens: Tokens = ALL) -> Tensor:
        weights = self.weights[tokens]
        if self.sampler_logprobs is not None:
            weights = weights * truncated_importance_weights(
                self._old(logprobs, tokens), self.sampler_logprobs[tokens]
            )
        return -(weights * (self.gain(logprobs, tokens) - self._penalty(logprobs, tokens))).sum()

    def clip_fraction(self, logprobs: Tensor) -> float:
        return (self.gain(logprobs) < self.ratio(logprobs) * self.advantages).double().mean().item()

    def metrics(self, logprobs: Tensor) -> dict[str, float | None]:
        kl = None if self.reference_logprobs is None else kl_estimate(logprobs, self.reference_logprobs)
        gap = None if self.sampler_logprobs is None else (self._old(logprobs) - self.sampler_logprobs).abs()
        return {
            "loss": self(logprobs).item(),
            "kl": None if kl is None else (self.weights * kl).sum().item() / self.weights.sum().item(),
            "clip_fraction": self.clip_fraction(logprobs),
            "logprob_gap": None if gap is None else gap.mean().item(),
            "logprob_gap_max": None if gap is None else gap.max().item(),
        }


class _Unclipped(GrpoLoss):
    def clip_fraction(self, logprobs: Tensor) -> float:
        return 0.0


class LikelihoodLoss(_Unclipped):
    """SFT, RFT and REINFORCE: the advantage is the gradient's coefficient."""

    def gain(self, logprobs: Tensor, tokens: Tokens = ALL) -> Tensor:
        return self.advantages[tokens] * logprobs


class GspoLoss(GrpoLoss):
    """One ratio for each output: the geometric mean of its tokens' ratios."""

    by_token = False

    def ratio(self, logprobs: Tensor, tokens: Tokens = ALL) -> Tensor:
        lengths = torch.tensor(self.lengths)
        means = self._by_output(logprobs - self._old(logprobs)) / lengths
        # Each token carries its own part of the gradient, so that advantages may differ within an output.
        own = (logprobs - logprobs.detach()).exp()
        return own * means.detach().clamp(max=MAX_LOG_RATIO).exp().repeat_interleave(lengths)


class _OfWholeOutputs(_Unclipped):
    by_token = False

    def _of_groups(self, logprobs: Tensor, members: Sequence[Tensor]) -> list[Tensor]:
        raise NotImplementedError

    def __call__(self, logprobs: Tensor, tokens: Tokens = ALL) -> Tensor:
        groups = torch.tensor(self.groups)
        losses = self._of_groups(logprobs, [groups == group for group in groups.unique()])
        return torch.stack(losses).mean() + (self.weights * self._penalty(logprobs)).sum()


class GvpoLoss(_OfWholeOutputs):
    """½ Σ_i [(R_i - mean R) - (r_i - mean r)]² for each group, with R = β Σ_t log π_θ/π_old."""

    def _of_groups(self, logprobs: Tensor, members: Sequence[Tensor]) -> list[Tensor]:
        implicit, centred = (
            self.beta * self._by_output(logprobs - self._old(logprobs)),
            self._output_advantages(),
        )
        return [
            ((implicit[group] - implicit[group].mean() - centred[group]) ** 2).sum() / 2 for group in members
        ]


class DpoLoss(_OfWholeOutputs):
    """-log sigmoid(β (Δ⁺ - Δ⁻)) for each pair, with Δ = Σ_t log π_θ/π_ref. The advantages are ±1."""

    def _of_groups(self, logprobs: Tensor, members: Sequence[Tensor]) -> list[Tensor]:
        assert self.reference_logprobs is not None
        signed = self._by_output(self.advantages * (logprobs - self.reference_logprobs))
        return [-functional.logsigmoid(self.beta * signed[pair].sum()) for pair in members]


LOSSES: dict[str, type[GrpoLoss]] = {
    "clipped": GrpoLoss,
    "likelihood": LikelihoodLoss,
    "gspo": GspoLoss,
    "gvpo": GvpoLoss,
    "dpo": DpoLoss,
}


@dataclass(frozen=True)
class ValueLoss(_Loss):
    """(V - (A + V_old))², for PPO's critic."""

    weights: Tensor
    returns: Tensor

    def __call__(self, values: Tensor, tokens: Tokens = ALL) -> Tensor:
        return (self.weights[tokens] * (values - self.returns[tokens]) ** 2).sum()


def linearised(loss: Callable[[Tensor], Tensor], logprobs: Tensor) -> "SftLoss":
    """A sum over tokens with the gradient that `loss` has at `logprobs`."""
    point = logprobs.detach().requires_grad_()
    return SftLoss(-torch.autograd.grad(loss(point), point)[0])


@dataclass(frozen=True)
class SftLoss(_Loss):
    weights: Tensor

    def __call__(self, logprobs: Tensor, tokens: Tensor | slice = slice(None)) -> Tensor:
        return -(self.weights[tokens] * logprobs).sum()
