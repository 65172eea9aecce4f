"""Update the policy on one batch with the method's loss, and replay a stored update."""

import logging
import math

from grpo_flow.grpo_stages.config import Algorithm, Config, Optimizer, Section
from grpo_flow.grpo_stages.engines.protocols import Learner
from grpo_flow.grpo_stages.plugins import Plugin
from grpo_flow.grpo_stages.rollouts import joined, mean
from grpo_flow.grpo_stages.stage import (
    NotReproducibleError,
    Stage,
    Summary,
    UnusableArtifactError,
    Work,
)
from grpo_flow.storage.artifact import Artifact, Row
from grpo_flow.storage.errors import UserError
from grpo_flow.storage.run_folder import RunFolder

log = logging.getLogger("grpo_flow")

DEFAULT_MAX_GAP = {"float32": 0.01, "bfloat16": 0.1}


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


def _batch(rollouts: Artifact, logprobs: Artifact, advantages: Artifact) -> list[Row]:
    return joined(rollouts.rows("rollouts"), logprobs.rows("logprobs"), advantages.rows("advantages"))


def run(
    work: Work,
    settings: Settings,
    *,
    policy: Artifact,
    rollouts: Artifact,
    logprobs: Artifact,
    advantages: Artifact,
) -> Summary:
    from grpo_flow.grpo_stages.optimising import optimise

    batch = _batch(rollouts, logprobs, advantages)
    work.resident.require_trust(settings.function)
    if (made_for := advantages.manifest.settings["name"]) != settings.algorithm.name:
        raise UserError(
            f"{advantages.address} was made for {made_for}. To change the method, fork at {rollouts.address}."
        )
    learner = work.resident.learner(policy, to_train=True)
    is_checked = settings.algorithm.recipe.data == "live" and not work.resident.is_inexact
    if is_checked and {row["policy_digest"] for row in batch} != {learner.weights_digest()}:
        raise UnusableArtifactError(
            rollouts.address,
            f"The sampler held other weights than those of {policy.address}. No update was made. "
            "Run the same command again to sample afresh.",
        )
    precisions = (work.resident.host.describe()["precision"], rollouts.manifest.runtime["precision"])
    max_gap = work.runtime.max_logprob_gap or max(DEFAULT_MAX_GAP[precision] for precision in precisions)
    metrics = optimise(learner, batch, work.address, settings, work.runtime.learner.token_budget, max_gap)
    if any(row["skipped"] and row["grad_norm"] is not None for row in metrics):
        log.warning("%s: a gradient was not finite, and was not applied.", work.address)
    work.draft.write_table("metrics", metrics)
    return {
        **{key: metrics[0][key] for key in ("loss", "kl", "logprob_gap", "learning_rate", "value_loss")},
        "grad_norm": mean(row["grad_norm"] for row in metrics if not row["skipped"]),
        "clip_fraction": mean(row["clip_fraction"] for row in metrics),
        "weights_digest": learner.weights_digest(),
        "critic_digest": metrics[-1]["critic_digest"],
    }


def replay(folder: RunFolder, learner: Learner, update: Artifact) -> None:
    """Apply a committed update again, with its own settings and micro-batches."""
    from grpo_flow.grpo_stages.optimising import optimise

    batch = _batch(*(folder.input_of(update, name) for name in ("rollouts", "logprobs", "advantages")))
    recorded = Settings.model_validate(update.manifest.settings)
    runtime = update.manifest.runtime
    last = optimise(learner, batch, update.address, recorded, runtime["learner"]["token_budget"], math.inf)[
        -1
    ]
    if any(last[key] != update.summary[key] for key in ("weights_digest", "critic_digest")):
        if recorded.function and not recorded.function.is_unchanged():
            raise NotReproducibleError(
                update.address,
                f"{recorded.function.path} has changed since {update.address}, which it no longer repeats.",
            )
        ranks = f", {runtime['ranks']} ranks" if runtime.get("ranks") else ""
        raise NotReproducibleError(
            update.address,
            f"Replaying {update.address} gives other bits here than where it first ran "
            f"({runtime['hardware']}, {runtime['threads']} threads{ranks}): "
            "hardware, threads, ranks, library versions or kernels differ.",
        )


UPDATE = Stage("update", run, settings, locations={"function": {"path"}})
