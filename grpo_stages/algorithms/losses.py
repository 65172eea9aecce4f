"""Policy losses. Every tensor has one entry per completion token of the batch, rollout after rollout.

Each token's share of the batch mean is fixed beforehand, in `weights`, so the losses of any split into
micro-batches add up to the same total. A method's `tokens` argument gives the places of a micro-batch's
tokens in the batch, and its `logprobs` are those of these tokens only.

A loss that is not such a sum has `by_token = False`. It is differentiated on the whole batch's log-probs, and
that gradient is sent back through the model.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from torch.nn import functional

MAX_LOG_RATIO = 20.0  # exp overflows float32 at 88, and the gradient norm squares it.
MAX_IMPORTANCE_WEIGHT = 2.0


def per_output_mean_weights(lengths: Sequence[int], outputs: int | None = None) -> Tensor:
    """Return the weight 1 / (`outputs` * |o_i|) for each token, where |o_i| is its rollout's length.

    This takes the mean over groups of equal size, their rollouts, and each rollout's tokens. `outputs` is the
    number of rollouts, by default `len(lengths)`.
    """
    counts = torch.tensor(lengths)
    return (1.0 / ((outputs or len(lengths)) * counts)).repeat_interleave(counts)


def token_weights(lengths: Sequence[int], outputs: int, denominator: str, max_new_tokens: int) -> Tensor:
    """Return each token's weight in the loss, for a recipe's `denominator`.

    `outputs` is the number of rollouts, including those that were left out because they have no gradient.
    """
    if denominator == "output":
        return per_output_mean_weights(lengths, outputs)
    total = outputs * max_new_tokens if denominator == "constant" else sum(lengths)
    return torch.full((sum(lengths),), 1 / total)


def probability_ratio(logprobs: Tensor, old_logprobs: Tensor) -> Tensor:
    """Return π / π_old for each token. The log of the ratio is capped, so that it cannot overflow."""
    return (logprobs - old_logprobs).clamp(max=MAX_LOG_RATIO).exp()


def clipped_surrogate(
    ratio: Tensor, advantages: Tensor, clip: float, clip_high: float | None = None
) -> Tensor:
    """Return PPO's clipped objective for each token. The upper range `clip_high` defaults to `clip`."""
    return torch.minimum(ratio * advantages, ratio.clamp(1 - clip, 1 + (clip_high or clip)) * advantages)


def kl_estimate(logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    """Return u - log u - 1 for each token, with u = π_ref / π_θ (DeepSeekMath, equation 4)."""
    log_u = (reference_logprobs - logprobs).clamp(max=MAX_LOG_RATIO)
    return torch.expm1(log_u) - log_u


def truncated_importance_weights(old_logprobs: Tensor, sampler_logprobs: Tensor) -> Tensor:
    """Return min(π_old / π_sampler, 2), which corrects for a sampler that rounds unlike the learner."""
    return probability_ratio(old_logprobs, sampler_logprobs).clamp(max=MAX_IMPORTANCE_WEIGHT)


Tokens = Tensor | slice
ALL = slice(None)


@dataclass(frozen=True)
class _Loss:
    # The model adds the gradient of minus this times each token's entropy, since only it has the logits.
    entropy_weight: float = field(default=0.0, kw_only=True)

    def to(self, device: torch.device) -> Self:
        """Return the same loss, with its tensors on that device."""
        tensors: dict[str, Any] = {
            name: value for name, value in vars(self).items() if isinstance(value, Tensor)
        }
        return replace(self, **{name: value.to(device, non_blocking=True) for name, value in tensors.items()})


@dataclass(frozen=True)
class GrpoLoss(_Loss):
    """Minus the GRPO objective (DeepSeekMath, equation 3). The other methods' losses are subclasses."""

    by_token: ClassVar[bool] = True

    weights: Tensor
    advantages: Tensor
    reference_logprobs: Tensor | None  # None where no reference ran.
    sampler_logprobs: Tensor | None  # None for rollouts that the current policy did not sample.
    old_logprobs: Tensor | None  # None in a batch's first update, where π_old is π_θ.
    clip: float
    kl_coef: float
    clip_high: float | None = None
    penalty: str = "paper"  # The form of the KL term: paper, corrected, to_old or none.
    beta: float = 0.1
    lengths: Sequence[int] = ()  # The number of tokens in each rollout.
    groups: Sequence[int] = ()  # For each rollout, the index of its group or pair.
    is_truncated: bool = False  # The sampler drew from only the likeliest tokens.
    reference_is_old: bool = False  # π_ref is π_old, so `reference_logprobs` would only add rounding.

    def _old(self, logprobs: Tensor, tokens: Tokens = ALL) -> Tensor:
        return logprobs.detach() if self.old_logprobs is None else self.old_logprobs[tokens]

    def reference(self, logprobs: Tensor, tokens: Tokens = ALL) -> Tensor | None:
        """Return these tokens' log-probs under the reference, or None if there is none."""
        if self.reference_logprobs is None:
            return None
        return self._old(logprobs, tokens) if self.reference_is_old else self.reference_logprobs[tokens]

    def _by_output(self, values: Tensor) -> Tensor:
        return torch.stack([output.sum() for output in values.split(list(self.lengths))])

    def _output_advantages(self) -> Tensor:
        return self._by_output(self.advantages) / torch.tensor(self.lengths)

    def _penalty(self, logprobs: Tensor, tokens: Tokens = ALL) -> Tensor | float:
        if self.penalty == "to_old":  # This estimates KL(π_old ‖ π_θ) from tokens that π_old sampled.
            return self.kl_coef * kl_estimate(self._old(logprobs, tokens), logprobs)
        if self.penalty == "none" or (reference := self.reference(logprobs, tokens)) is None:
            return 0.0
        kl = kl_estimate(logprobs, reference)
        # Multiplied by the ratio, the estimate has the gradient of KL(π_θ ‖ π_ref), not of the reverse KL.
        return self.kl_coef * (
            kl * self._token_ratio(logprobs, tokens) if self.penalty == "corrected" else kl
        )

    def _token_ratio(self, logprobs: Tensor, tokens: Tokens = ALL) -> Tensor:
        return probability_ratio(logprobs, self._old(logprobs, tokens))

    def ratio(self, logprobs: Tensor, tokens: Tokens = ALL) -> Tensor:
        """Return the ratio that is clipped, for each token. In GRPO it is the token's own π_θ / π_old."""
        return self._token_ratio(logprobs, tokens)

    def gain(self, logprobs: Tensor, tokens: Tokens = ALL) -> Tensor:
        """Return each token's objective, without its weight and without the KL term.

        If `by_token` is true, it must have no gradient where the advantage is 0, since such rollouts may be
        left out of the batch.
        """
        return clipped_surrogate(
            self.ratio(logprobs, tokens), self.advantages[tokens], self.clip, self.clip_high
        )

    def __call__(self, logprobs: Tensor, tokens: Tokens = ALL) -> Tensor:
        """Return these tokens' share of the batch's loss, as a scalar."""
        weights = self.weights[tokens]
        if self.sampler_logprobs is not None:
            weights = weights * truncated_importance_weights(
                self._old(logprobs, tokens), self.sampler_logprobs[tokens]
            )
        return -(weights * (self.gain(logprobs, tokens) - self._penalty(logprobs, tokens))).sum()

    def clip_fraction(self, logprobs: Tensor) -> float:
        """Return the share of the batch's tokens whose objective is lowered by clipping."""
        return (self.gain(logprobs) < self.ratio(logprobs) * self.advantages).double().mean().item()

    def metrics(self, logprobs: Tensor) -> dict[str, float | None]:
        """Return the batch's loss, KL, clip fraction, and the gap between the sampler's log-probs and π_old.

        The KL is None without a reference, and the gap is None without the sampler's log-probs.
        """
        kl = None if (reference := self.reference(logprobs)) is None else kl_estimate(logprobs, reference)
        gap = None if self.sampler_logprobs is None else self._old(logprobs) - self.sampler_logprobs
        if gap is not None:  # Truncation can only raise a token's probability, so only a fall is a fault.
            gap = gap.clamp(min=0) if self.is_truncated else gap.abs()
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
    """The loss of SFT, RFT and REINFORCE, in which the advantage is the coefficient of the gradient."""

    def gain(self, logprobs: Tensor, tokens: Tokens = ALL) -> Tensor:
        """Return each token's log-prob times its advantage."""
        return self.advantages[tokens] * logprobs


class GspoLoss(GrpoLoss):
    """The loss of GSPO, which clips one ratio for each rollout."""

    by_token = False

    def ratio(self, logprobs: Tensor, tokens: Tokens = ALL) -> Tensor:
        """Return for each token the geometric mean of its rollout's ratios. It needs the whole batch."""
        lengths = torch.tensor(self.lengths)
        means = self._by_output(logprobs - self._old(logprobs)) / lengths
        # Each token carries its own part of the gradient, so that advantages may differ within a rollout.
        own = (logprobs - logprobs.detach()).exp()
        return own * means.detach().clamp(max=MAX_LOG_RATIO).exp().repeat_interleave(lengths)


class _OfWholeOutputs(_Unclipped):
    """A loss that is a mean over groups or pairs of whole rollouts, plus the KL term."""

    by_token = False

    def _of_groups(self, logprobs: Tensor, members: Sequence[Tensor]) -> list[Tensor]:
        raise NotImplementedError

    def __call__(self, logprobs: Tensor, tokens: Tokens = ALL) -> Tensor:
        groups = torch.tensor(self.groups)
        losses = self._of_groups(logprobs, [groups == group for group in groups.unique()])
        return torch.stack(losses).mean() + (self.weights * self._penalty(logprobs)).sum()


class GvpoLoss(_OfWholeOutputs):
    """The loss of GVPO: ½ Σ_i [(R_i - mean R) - (r_i - mean r)]² per group, with R = β Σ_t log π_θ/π_old."""

    def _of_groups(self, logprobs: Tensor, members: Sequence[Tensor]) -> list[Tensor]:
        implicit, centred = (
            self.beta * self._by_output(logprobs - self._old(logprobs)),
            self._output_advantages(),
        )
        return [
            ((implicit[group] - implicit[group].mean() - centred[group]) ** 2).sum() / 2 for group in members
        ]


class DpoLoss(_OfWholeOutputs):
    """The loss of DPO: -log sigmoid(β (Δ⁺ - Δ⁻)) for each pair, with Δ = Σ_t log π_θ/π_ref.

    The advantages are +1 for the better rollout and -1 for the worse one.
    """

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
    """The loss of PPO's critic: (V - returns)² for each token, where the returns are A + V_old."""

    weights: Tensor
    returns: Tensor

    def __call__(self, values: Tensor, tokens: Tokens = ALL) -> Tensor:
        """Return these tokens' share of the batch's loss, as a scalar."""
        return (self.weights[tokens] * (values - self.returns[tokens]) ** 2).sum()


def linearised(loss: Callable[[Tensor], Tensor], logprobs: Tensor) -> "SftLoss":
    """Return a loss that is a sum over tokens, and has the gradient that `loss` has at `logprobs`.

    Unlike `loss`, it can be computed one micro-batch at a time.
    """
    point = logprobs.detach().requires_grad_()
    return SftLoss(-torch.autograd.grad(loss(point), point)[0])


@dataclass(frozen=True)
class SftLoss(_Loss):
    """Minus a weighted sum of the tokens' log-probs."""

    weights: Tensor

    def __call__(self, logprobs: Tensor, tokens: Tensor | slice = slice(None)) -> Tensor:
        """Return these tokens' share of the batch's loss, as a scalar."""
        return -(self.weights[tokens] * logprobs).sum()
