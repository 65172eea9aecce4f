"""Update the policy on one batch with the method's loss."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from ...storage import Address, Artifact, Row, UserError
from ..algorithms.means import mean
from ..algorithms.schedule import learning_rate
from ..config import Algorithm, Config, Optimizer, Section, added
from ..config.runtime import EarlierRounds
from ..core.errors import UnusableArtifactError
from ..core.log import log
from ..core.rollouts import Rollouts
from ..engines.options import AdamWOptions
from ..engines.protocols import Learner
from ..engines.sampling.sampler_check import describe_gap, max_gap
from ..rewards.functions.plugins import Plugin
from .common.sampling import DecodingSettings, episodes
from .stage import Stage, StageContext, Summary, require_finite

if TYPE_CHECKING:
    from ..algorithms.losses import GrpoLoss

CRITIC_RATE_FACTOR = 5


class Settings(Section):
    """The settings of the `update` stage. `function` is the user's own loss."""

    algorithm: Algorithm
    optimizer: Optimizer
    temperature: float
    steps_per_round: int
    max_new_tokens: int
    function: Plugin | None
    is_truncated: bool = added(False)

    @property
    def critic_rate_factor(self) -> float:
        """The critic's learning rate, as a multiple of the policy's."""
        own = self.algorithm.critic_learning_rate
        return CRITIC_RATE_FACTOR if own is None else own / (self.optimizer.learning_rate or math.inf)


def settings(config: Config) -> Settings:
    """Take this stage's settings from the config, with the method's defaults filled in."""
    algorithm = config.algorithm.resolved().model_copy(update={"advantage": None, "loss": None})
    is_truncated = DecodingSettings.pick(config.sampling).truncation is not None
    return Settings.pick(
        config,
        config.sampling,
        algorithm=algorithm,
        function=Plugin.of(config.algorithm.loss),
        is_truncated=is_truncated,
    )


def read_batch(rollouts: Artifact, logprobs: Artifact, advantages: Artifact) -> Rollouts:
    """Read the rollouts of a step, with their log-probs and advantages."""
    batch = Rollouts.read(rollouts).join(logprobs, "logprobs").join(advantages, "advantages")
    batch.reference_is_policy = [logprobs.summary.get("reference_is_policy")] * len(batch)
    return batch


def _check_inputs(batch: Rollouts, address: Address, algorithm: Algorithm) -> None:
    """Raise a `UserError` if the batch lacks a column that the method needs.

    This happens when a fork has settings that the stages before it did not prepare for.
    """
    recipe = algorithm.recipe
    needs = {
        "sample": recipe.is_on_policy and batch.sampler_logprobs[0] is None,
        "logprobs": algorithm.needs_reference and None in batch.reference_logprobs,
        "advantage": (recipe.has_critic and batch.returns[0] is None)
        or (recipe.takes_pairs and not batch.pair_id[0]),
    }
    for stage, is_missing in needs.items():
        if is_missing:
            raise UserError(
                f"With these settings, {address} needs a column that the stage `{stage}` did not store. "
                f"Fork at {address._replace(stage=stage)}."
            )


def _check_gap(gap: float | None, address: Address, limit: float) -> None:
    """Reject the step's rollouts if the sampler's log-probs are too far from the learner's."""
    require_finite([gap or 0.0], address, "optimizer")
    if gap is not None and gap > limit:
        message = describe_gap(gap, limit, "No update was made.")
        raise UnusableArtifactError(address._replace(stage="sample"), message)


def _check_digests(batch: Rollouts, rollouts: Artifact, digests: set[str | None]) -> None:
    """Reject the step's rollouts unless they were sampled from weights with one of these digests."""
    # Weights that were rebuilt up to rounding, before the sampling or since, are the policy's too.
    if not set(batch.policy_digest) <= (digests | {rollouts.manifest.runtime.get("rebuilt_digest")}) - {None}:
        raise UnusableArtifactError(
            rollouts.address,
            f"The sampler held other weights than those of {rollouts.manifest.inputs['policy'].address}. "
            "No update was made. Run the same command again to sample afresh.",
        )


def _parts(batch: Rollouts, settings: Settings) -> Iterator[tuple[Rollouts, "GrpoLoss"]]:
    """Yield each mini-batch that has anything to train on, with its loss."""
    from ..algorithms.batch_losses import loss_of, mini_batches, with_gradient, without_cut_off

    algorithm = settings.algorithm
    for whole in mini_batches(batch, algorithm.mini_batches):
        if part := without_cut_off(whole) if algorithm.mask_truncated else whole:
            part = part if settings.function else with_gradient(part, algorithm)
            loss = loss_of(part, algorithm, len(whole), settings.max_new_tokens)
            yield part, replace(loss, is_truncated=settings.is_truncated)


def optimise(
    learner: Learner,
    batch: Rollouts,
    address: Address,
    settings: Settings,
    budget: int,
    gap_limit: float,
    earlier: EarlierRounds,
) -> list[Row]:
    """Take the optimizer steps on one batch, and return a row of metrics for each."""
    from ..algorithms.batch_losses import value_loss_of
    from .common.gradients import backward, users_loss

    algorithm, function, adamw = settings.algorithm, settings.function, settings.optimizer.to(AdamWOptions)
    rate = learning_rate(settings.optimizer, earlier.steps_done(address, settings.steps_per_round) - 1)
    blank: Row = dict.fromkeys(address.facts.tables["metrics"])
    blank |= {"update": 1, "learning_rate": rate, "skipped": True}
    if batch := batch.where(batch.kept):
        _check_inputs(batch, address, algorithm)
    parts = list(_parts(batch, settings)) if batch else []
    if not parts:  # No group has a signal, no pair has a winner, or every rollout was cut off.
        return [blank | {"weights_digest": learner.weights_digest()}]
    # π_old is the policy before the first step. The first mini-batch gets it from its own backward pass.
    for index, (part, loss) in enumerate(parts[1:], 1):
        old = learner.logprobs(episodes(part), settings.temperature, budget)
        _check_gap(loss.metrics(old)["logprob_gap"], address, gap_limit)
        parts[index] = part, replace(loss, old_logprobs=old)
    metrics = []
    for update in range(1, algorithm.updates_per_batch * len(parts) + 1):
        part, loss = parts[(update - 1) % len(parts)]
        logprobs = backward(learner, part, loss, function, settings.temperature, budget)
        if update == 1:
            parts[0] = part, (loss := replace(loss, old_logprobs=logprobs))
        row = blank | loss.metrics(logprobs)
        if function:
            row["loss"] = users_loss(function, loss, logprobs).item()
        _check_gap(row["logprob_gap"], address, gap_limit)
        grad_norm = learner.step(adamw, rate)
        if algorithm.recipe.has_critic:
            critic, value_loss = learner.critic(), value_loss_of(part, loss)
            values = critic.backward(episodes(part), value_loss, 1.0, budget)
            if not math.isfinite(critic.step(adamw, rate * settings.critic_rate_factor)):
                log.warning("%s: the critic's gradient was not finite, and was not applied.", address)
            row |= {"value_loss": value_loss(values).item(), "critic_digest": critic.weights_digest()}
        row |= {"update": update, "grad_norm": grad_norm, "skipped": not math.isfinite(grad_norm)}
        metrics.append(row | {"weights_digest": learner.weights_digest()})
    return metrics


def run(
    context: StageContext,
    settings: Settings,
    *,
    policy: Artifact,
    rollouts: Artifact,
    logprobs: Artifact,
    advantages: Artifact,
) -> Summary:
    """Check that the policy sampled the batch, update it, and write the metrics."""
    batch = read_batch(rollouts, logprobs, advantages)
    if (made_for := advantages.manifest.settings["name"]) != settings.algorithm.name:
        raise UserError(
            f"{advantages.address} was made for {made_for}. To change the method, fork at {rollouts.address}."
        )
    learner = context.policies.learner(policy, to_train=True)
    runtime, is_on_policy = rollouts.manifest.runtime, settings.algorithm.recipe.is_on_policy
    is_lagged = bool(runtime.get("lag")) and rollouts.manifest.inputs["policy"].id != policy.id
    if is_on_policy and context.policies.trusts_digests:
        own = {learner.weights_digest(), policy.summary.get("weights_digest")}
        _check_digests(batch, rollouts, {context.policies.digest_behind(rollouts)} if is_lagged else own)
    limit = max_gap(context.runtime.max_logprob_gap, context.policies.precision, runtime["precision"])
    if is_lagged:  # The gap is then the policy's own change. The `sample` stage has checked the sampler.
        limit = math.inf
    budget, earlier = context.runtime.learner.token_budget, context.runtime.earlier
    metrics = optimise(learner, batch, context.address, settings, budget, limit, earlier)
    if any(row["skipped"] and row["grad_norm"] is not None for row in metrics):
        log.warning("%s: a gradient was not finite, and was not applied.", context.address)
    if settings.optimizer.learning_rate and not metrics[0]["learning_rate"] and context.address.step == 1:
        log.warning(
            "%s: the learning rate has fallen to 0, so this round learns nothing. To go on, advance with a "
            "higher optimizer.final_fraction.",
            context.address,
        )
    context.draft.write_table("metrics", metrics)
    return {
        **{key: metrics[0][key] for key in ("loss", "kl", "logprob_gap", "learning_rate", "value_loss")},
        "grad_norm": mean(row["grad_norm"] for row in metrics if not row["skipped"]),
        "clip_fraction": mean(row["clip_fraction"] for row in metrics),
        "weights_digest": learner.weights_digest(),
        "critic_digest": metrics[-1]["critic_digest"],
        "trained_tokens": sum(batch.where(batch.kept).trained_lengths),
    }


UPDATE = Stage(
    "update", run, settings, needs=("policies",), locations={"function": {"path"}}, may_round=lambda *_: True
)
