"""A method's loss for one batch. Only the tokens that the loss mask counts become entries of its tensors."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from ..config import Algorithm
from ..core.rollouts import Rollouts
from .losses import LOSSES, GrpoLoss, ValueLoss, token_weights


def per_token(batch: Rollouts, column: Sequence[list[float] | None]) -> Tensor:
    """Turn one of the batch's per-token columns into a tensor, rollout after rollout."""
    return torch.tensor([value for values in batch.trained(column) for value in values], dtype=torch.float32)


def mini_batches(batch: Rollouts, count: int) -> list[Rollouts]:
    """Divide a batch's groups, in their order, into at most `count` parts of about equal size."""
    groups = batch.groups()
    ends = sorted({len(groups) * part // count for part in range(count + 1)})
    return [Rollouts.concat(groups[start:end]) for start, end in pairwise(ends)]


def without_cut_off(batch: Rollouts) -> Rollouts:
    """Leave out the rollouts that a limit cut off, and the other half of any pair that they are in."""
    reasons = list(zip(batch.pair_id, batch.finish_reason, strict=True))
    broken = {pair for pair, reason in reasons if pair and reason != "stop"}
    return batch.where(reason == "stop" and pair not in broken for pair, reason in reasons)


def with_gradient(batch: Rollouts, algorithm: Algorithm) -> Rollouts:
    """Leave out the rollouts whose advantages are all 0, if that does not change the method's gradient."""
    recipe = algorithm.recipe
    is_sum = LOSSES[recipe.loss].by_token and recipe.denominator != "batch"
    if algorithm.kl_coef or algorithm.entropy_coef or recipe.has_critic or not is_sum:
        return batch
    return batch.where(map(any, batch.advantages)) or batch.take([0])  # One stays, so that AdamW steps.


def loss_of(batch: Rollouts, algorithm: Algorithm, count: int, max_new_tokens: int) -> GrpoLoss:
    """Build the loss of a batch's first update. `count` includes rollouts that `with_gradient` left out."""
    recipe, lengths = algorithm.recipe, batch.trained_lengths
    numbers: dict[str, int] = {}
    groups = [pair_id or group_id for pair_id, group_id in zip(batch.pair_id, batch.group_id, strict=True)]
    penalty: str = algorithm.kl_gradient
    if recipe.has_critic:
        penalty = "to_old" if algorithm.ppo_kl == "old_in_loss" else "none"
    return LOSSES[recipe.loss](
        weights=token_weights(lengths, count, recipe.denominator, max_new_tokens),
        advantages=per_token(batch, batch.advantages),
        reference_logprobs=per_token(batch, batch.reference_logprobs) if algorithm.needs_reference else None,
        sampler_logprobs=per_token(batch, batch.sampler_logprobs) if recipe.is_on_policy else None,
        old_logprobs=None,
        reference_is_old=bool(batch.reference_is_policy[0]),
        clip=algorithm.clip,
        clip_high=algorithm.clip_high,
        kl_coef=algorithm.kl_coef or 0.0,
        penalty=penalty,
        beta=algorithm.beta,
        lengths=lengths,
        entropy_weight=algorithm.entropy_coef / sum(lengths),
        groups=[numbers.setdefault(group, len(numbers)) for group in groups],
    )


def value_loss_of(batch: Rollouts, loss: GrpoLoss) -> ValueLoss:
    """Build the critic's loss, which weighs tokens as the policy's loss does."""
    return ValueLoss(loss.weights, per_token(batch, batch.returns))
