"""Update the policy on one batch by maximising the GRPO objective, and replay a stored update."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace

from grpo_flow.grpo_stages.algorithms.schedule import learning_rate
from grpo_flow.grpo_stages.config import Algorithm, Config, Optimizer, Section
from grpo_flow.grpo_stages.engines.protocols import Learner
from grpo_flow.grpo_stages.rollouts import episodes, joined, mean
from grpo_flow.grpo_stages.stage import (
    NotReproducibleError,
    Stage,
    Summary,
    UnusableArtifactError,
    Work,
    require_finite,
)
from grpo_flow.storage.address import Address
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


def settings(config: Config) -> Settings:
    return Settings(
        algorithm=config.algorithm,
        optimizer=config.optimizer,
        temperature=config.sampling.temperature,
        steps_per_round=config.steps_per_round,
    )


def _batch(rollouts: Artifact, logprobs: Artifact, advantages: Artifact) -> list[Row]:
    return joined(rollouts.rows("rollouts"), logprobs.rows("logprobs"), advantages.rows("advantages"))


def _optimise(
    learner: Learner,
    batch: Sequence[Row],
    address: Address,
    settings: Settings,
    token_budget: int,
    max_gap: float,
) -> list[Row]:
    import torch

    from grpo_flow.grpo_stages.algorithms.losses import GrpoLoss, per_output_mean_weights

    def per_token(column: str) -> torch.Tensor:
        return torch.tensor([value for row in batch for value in row[column]], dtype=torch.float32)

    outputs = len(batch)
    if settings.algorithm.kl_coef == 0:
        # An output without advantage then has no gradient. One stays, so that AdamW takes its step.
        batch = [row for row in batch if any(row["advantages"])] or batch[:1]
    elif batch[0]["reference_logprobs"] is None:
        raise UserError(
            f"{address} needs the reference's log-probs, which were not computed with algorithm.kl_coef 0. "
            f"Fork at {address._replace(stage='logprobs')}."
        )
    loss = GrpoLoss(
        weights=per_output_mean_weights([len(row["completion_ids"]) for row in batch], outputs),
        advantages=per_token("advantages"),
        reference_logprobs=per_token("reference_logprobs") if settings.algorithm.kl_coef else None,
        sampler_logprobs=per_token("sampler_logprobs"),
        old_logprobs=None,
        clip=settings.algorithm.clip,
        kl_coef=settings.algorithm.kl_coef,
    )
    rate = learning_rate(settings.optimizer, address.steps_before(settings.steps_per_round))
    metrics = []
    for update in range(1, settings.algorithm.updates_per_batch + 1):
        logprobs = learner.backward(episodes(batch), loss, settings.temperature, token_budget)
        if update == 1:
            loss = replace(loss, old_logprobs=logprobs)
        row: Row = loss.metrics(logprobs)
        require_finite([row["logprob_gap"]], address, "optimizer")
        if row["logprob_gap"] > max_gap:
            raise UnusableArtifactError(
                address._replace(stage="sample"),
                f"The sampler's log-probs are {row['logprob_gap']:.3g} a token from the learner's, above "
                f"sampling.max_logprob_gap ({max_gap:g}), so the samples may not be the policy's. "
                "No update was made. Resume with sampling.engine=torch, or with a higher limit if low "
                "precision explains the gap.",
            )
        grad_norm = learner.step(settings.optimizer, rate)
        row |= {"update": update, "learning_rate": rate, "grad_norm": grad_norm}
        metrics.append(
            row | {"skipped": not math.isfinite(grad_norm), "weights_digest": learner.weights_digest()}
        )
    return metrics


def run(
    work: Work,
    settings: Settings,
    *,
    policy: Artifact,
    rollouts: Artifact,
    logprobs: Artifact,
    advantages: Artifact,
) -> Summary:
    batch = _batch(rollouts, logprobs, advantages)
    learner = work.resident.learner(policy, to_train=True)
    if {row["policy_digest"] for row in batch} != {learner.weights_digest()} and not work.resident.is_inexact:
        raise UnusableArtifactError(
            rollouts.address,
            f"The sampler held other weights than those of {policy.address}. No update was made. "
            "Run the same command again to sample afresh.",
        )
    precisions = (work.resident.compute.precision, rollouts.manifest.runtime["precision"])
    max_gap = work.runtime.max_logprob_gap or max(DEFAULT_MAX_GAP[precision] for precision in precisions)
    metrics = _optimise(learner, batch, work.address, settings, work.runtime.learner.token_budget, max_gap)
    if any(row["skipped"] for row in metrics):
        log.warning("%s: a gradient was not finite, and was not applied.", work.address)
    work.draft.write_table("metrics", metrics)
    return {
        **{key: metrics[0][key] for key in ("loss", "kl", "logprob_gap", "learning_rate")},
        "grad_norm": mean(row["grad_norm"] for row in metrics if not row["skipped"]),
        "clip_fraction": mean(row["clip_fraction"] for row in metrics),
        "weights_digest": learner.weights_digest(),
    }


def replay(folder: RunFolder, learner: Learner, update: Artifact) -> None:
    """Apply a committed update again, with its own settings and micro-batches."""
    batch = _batch(*(folder.input_of(update, name) for name in ("rollouts", "logprobs", "advantages")))
    recorded = Settings.model_validate(update.manifest.settings)
    runtime = update.manifest.runtime
    _optimise(learner, batch, update.address, recorded, runtime["learner"]["token_budget"], math.inf)
    if learner.weights_digest() != update.summary["weights_digest"]:
        raise NotReproducibleError(
            update.address,
            f"Replaying {update.address} gives other bits here than where it first ran "
            f"({runtime['hardware']}, {runtime['threads']} threads): "
            "hardware, threads, library versions or kernels differ.",
        )


UPDATE = Stage("update", run, settings)
