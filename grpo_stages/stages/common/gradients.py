"""The optimizer steps on one batch, when an update first runs and when it is applied again."""

import math
from collections.abc import Sequence
from dataclasses import replace
from types import SimpleNamespace

import torch
from torch import Tensor

from ....storage.address import Address
from ....storage.artifact import Row
from ....storage.errors import UserError
from ...algorithms import losses
from ...algorithms.schedule import learning_rate
from ...core.errors import UnusableArtifactError
from ...engines.options import AdamWOptions
from ...engines.protocols import Learner
from ...engines.sampling.sampler_check import describe_gap
from ..stage import require_finite
from ..update import Settings
from .sampling import episodes

CRITIC_RATE_FACTOR = 5


def _per_token(batch: Sequence[Row], column: str) -> Tensor:
    return torch.tensor([value for row in batch for value in row[column]], dtype=torch.float32)


def _loss(batch: Sequence[Row], outputs: int, settings: Settings) -> losses.GrpoLoss:
    algorithm, recipe = settings.algorithm, settings.algorithm.recipe
    lengths = [len(row["completion_ids"]) for row in batch]
    groups: dict[str, int] = {}
    penalty: str = algorithm.kl_gradient
    if recipe.has_critic:
        penalty = "to_old" if algorithm.ppo_kl == "old_in_loss" else "none"
    return losses.LOSSES[recipe.loss](
        weights=losses.token_weights(lengths, outputs, recipe.denominator, settings.max_new_tokens),
        advantages=_per_token(batch, "advantages"),
        reference_logprobs=_per_token(batch, "reference_logprobs") if algorithm.needs_reference else None,
        sampler_logprobs=_per_token(batch, "sampler_logprobs") if recipe.data == "live" else None,
        old_logprobs=None,
        clip=algorithm.clip,
        clip_high=algorithm.clip_high,
        kl_coef=algorithm.kl_coef or 0.0,
        penalty=penalty,
        beta=algorithm.beta,
        lengths=lengths,
        groups=[groups.setdefault(row["pair_id"] or row["group_id"], len(groups)) for row in batch],
    )


def _with_gradient(kept: Sequence[Row], settings: Settings) -> Sequence[Row]:
    """With no KL term, an output without advantage adds nothing to a sum over tokens."""
    algorithm, recipe = settings.algorithm, settings.algorithm.recipe
    is_sum = losses.LOSSES[recipe.loss].by_token and recipe.denominator != "batch"
    if algorithm.kl_coef or settings.function or recipe.has_critic or not is_sum:
        return kept
    return [row for row in kept if any(row["advantages"])] or kept[:1]  # One stays, so that AdamW steps.


def _users_loss(loss: losses.GrpoLoss, logprobs: Tensor, settings: Settings) -> Tensor:
    assert settings.function is not None
    old = logprobs.detach() if loss.old_logprobs is None else loss.old_logprobs
    shown = ("advantages", "reference_logprobs", "weights", "lengths", "groups")
    value = settings.function(
        logprobs, SimpleNamespace(old_logprobs=old, **{key: getattr(loss, key) for key in shown})
    )
    if not isinstance(value, Tensor) or value.ndim or value.requires_grad != logprobs.requires_grad:
        raise settings.function.mistake(
            f"must return a scalar tensor that depends on the log-probs, not {repr(value)[:80]}"
        )
    return value


def _backward(
    learner: Learner, batch: Sequence[Row], loss: losses.GrpoLoss, settings: Settings, budget: int
) -> Tensor:
    if loss.by_token and settings.function is None:
        return learner.backward(episodes(batch), loss, settings.temperature, budget)
    whole = (lambda logprobs: _users_loss(loss, logprobs, settings)) if settings.function else loss
    linear = losses.linearised(whole, learner.logprobs(episodes(batch), settings.temperature, budget))
    return learner.backward(episodes(batch), linear, settings.temperature, budget)


def _check_gap(gap: float | None, address: Address, max_gap: float) -> None:
    require_finite([gap or 0.0], address, "optimizer")
    if gap is not None and gap > max_gap:
        raise UnusableArtifactError(
            address._replace(stage="sample"), describe_gap(gap, max_gap, "No update was made.")
        )


def _train_critic(
    critic: Learner, batch: Sequence[Row], weights: Tensor, settings: Settings, rate: float, budget: int
) -> Row:
    loss, own = (
        losses.ValueLoss(weights, _per_token(batch, "returns")),
        settings.algorithm.critic_learning_rate,
    )
    values = critic.backward(episodes(batch), loss, 1.0, budget)
    factor = CRITIC_RATE_FACTOR if own is None else own / (settings.optimizer.learning_rate or math.inf)
    critic.step(settings.optimizer.to(AdamWOptions), rate * factor)
    return {"value_loss": loss(values).item(), "critic_digest": critic.weights_digest()}


def _check_inputs(row: Row, address: Address, settings: Settings) -> None:
    """A fork may bring settings that the stages before it did not prepare for."""
    algorithm, recipe = settings.algorithm, settings.algorithm.recipe
    needs = {
        "sample": recipe.data == "live" and row["sampler_logprobs"] is None,
        "logprobs": algorithm.needs_reference and row["reference_logprobs"] is None,
        "advantage": (recipe.has_critic and row["returns"] is None)
        or (recipe.loss == "dpo" and not row["pair_id"]),
    }
    for stage, is_missing in needs.items():
        if is_missing:
            raise UserError(
                f"With these settings {address} needs more than `{stage}` stored. Fork at "
                f"{address._replace(stage=stage)}."
            )


def optimise(
    learner: Learner, rows: Sequence[Row], address: Address, settings: Settings, budget: int, max_gap: float
) -> list[Row]:
    """A row of metrics for each optimizer step."""
    rate = learning_rate(settings.optimizer, address.steps_before(settings.steps_per_round))
    blank = dict.fromkeys(
        (
            "loss",
            "kl",
            "clip_fraction",
            "grad_norm",
            "logprob_gap",
            "logprob_gap_max",
            "value_loss",
            "critic_digest",
        )
    )
    blank_row: Row = blank | {"update": 1, "learning_rate": rate, "skipped": True}
    kept = [row for row in rows if row["kept"]]
    if not kept:  # No group has signal, or no pair a winner.
        return [blank_row | {"weights_digest": learner.weights_digest()}]
    _check_inputs(kept[0], address, settings)
    batch = _with_gradient(kept, settings)
    loss, metrics = _loss(batch, len(kept), settings), []
    for update in range(1, settings.algorithm.updates_per_batch + 1):
        logprobs = _backward(learner, batch, loss, settings, budget)
        if update == 1:
            loss = replace(loss, old_logprobs=logprobs)
        row = blank_row | loss.metrics(logprobs)
        if settings.function:
            row["loss"] = _users_loss(loss, logprobs, settings).item()
        _check_gap(row["logprob_gap"], address, max_gap)
        grad_norm = learner.step(settings.optimizer.to(AdamWOptions), rate)
        if settings.algorithm.recipe.has_critic:
            row |= _train_critic(learner.critic(), batch, loss.weights, settings, rate, budget)
        row |= {"update": update, "grad_norm": grad_norm, "skipped": not math.isfinite(grad_norm)}
        metrics.append(row | {"weights_digest": learner.weights_digest()})
    return metrics
