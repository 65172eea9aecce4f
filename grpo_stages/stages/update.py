"""Update the policy on one batch with the method's loss."""

import logging

from ...storage.artifact import Artifact, Row
from ...storage.errors import UserError
from ..config.root import Algorithm, Config, Optimizer, Section
from ..core.errors import UnusableArtifactError
from ..engines.sampling.sampler_check import max_gap
from ..rewards.functions.plugins import Plugin
from .common.sampling import joined, mean
from .stage import Stage, StageContext, Summary

log = logging.getLogger("grpo_flow")


class Settings(Section):
    algorithm: Algorithm
    optimizer: Optimizer
    temperature: float
    steps_per_round: int
    max_new_tokens: int
    function: Plugin | None


def settings(config: Config) -> Settings:
    return Settings(
        algorithm=config.algorithm.resolved().model_copy(update={"advantage": None, "loss": None}),
        optimizer=config.optimizer,
        temperature=config.sampling.temperature,
        steps_per_round=config.steps_per_round,
        max_new_tokens=config.sampling.max_new_tokens,
        function=Plugin.of(config.algorithm.loss),
    )


def batch_of(rollouts: Artifact, logprobs: Artifact, advantages: Artifact) -> list[Row]:
    """The rollouts of a step, with their log-probs and advantages."""
    return joined(rollouts.rows("rollouts"), logprobs.rows("logprobs"), advantages.rows("advantages"))


def run(
    context: StageContext,
    settings: Settings,
    *,
    policy: Artifact,
    rollouts: Artifact,
    logprobs: Artifact,
    advantages: Artifact,
) -> Summary:
    from .common.gradients import optimise

    batch = batch_of(rollouts, logprobs, advantages)
    context.resident.require_trust(settings.function)
    if (made_for := advantages.manifest.settings["name"]) != settings.algorithm.name:
        raise UserError(
            f"{advantages.address} was made for {made_for}. To change the method, fork at {rollouts.address}."
        )
    learner = context.resident.learner(policy, to_train=True)
    # Weights that were rebuilt up to rounding, before the sampling or since, are the policy's too.
    digests = {
        learner.weights_digest(),
        policy.summary.get("weights_digest"),
        rollouts.manifest.runtime.get("rebuilt_digest"),
    } - {None}
    is_checked = settings.algorithm.recipe.data == "live" and context.resident.trusts_digests
    if is_checked and not {row["policy_digest"] for row in batch} <= digests:
        raise UnusableArtifactError(
            rollouts.address,
            f"The sampler held other weights than those of {policy.address}. No update was made. "
            "Run the same command again to sample afresh.",
        )
    limit = max_gap(
        context.runtime.max_logprob_gap,
        context.resident.host.describe()["precision"],
        rollouts.manifest.runtime["precision"],
    )
    metrics = optimise(learner, batch, context.address, settings, context.runtime.learner.token_budget, limit)
    if any(row["skipped"] and row["grad_norm"] is not None for row in metrics):
        log.warning("%s: a gradient was not finite, and was not applied.", context.address)
    context.draft.write_table("metrics", metrics)
    return {
        **{key: metrics[0][key] for key in ("loss", "kl", "logprob_gap", "learning_rate", "value_loss")},
        "grad_norm": mean(row["grad_norm"] for row in metrics if not row["skipped"]),
        "clip_fraction": mean(row["clip_fraction"] for row in metrics),
        "weights_digest": learner.weights_digest(),
        "critic_digest": metrics[-1]["critic_digest"],
    }


UPDATE = Stage("update", run, settings, locations={"function": {"path"}})
