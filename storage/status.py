"""How far a run has got, from its manifests and verdicts."""

from collections import defaultdict
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

from pydantic import BaseModel

from .address import Address
from .artifact import Artifact, Row
from .best_round import best_round
from .labelling import Waiting
from .manifest import seconds_of, setting_differences
from .record import RunRecord
from .run_folder import RunFolder
from .usage import Usage, read_usage

State = Literal["finished", "running", "interrupted", "failed", "waiting"]


class HeldOut(BaseModel):
    """The figures of one test set. An accuracy is the greedy rollouts', unless it is called sampled."""

    prompts: int
    accuracy: float | None
    sampled_accuracy: float | None
    reward: float | None
    sources: dict[str, float | None]  # The mean of each reward source, before its weight.


class RoundSummary(BaseModel):
    """The main figures of one round.

    A figure is None if its stage has not run. A figure that each step has is the mean over the round's steps.
    The reward model's are those of its last retraining.
    """

    round: int
    steps: int
    reward: float | None
    train_accuracy: float | None
    kl: float | None
    unverified_signal: float | None
    heldout_accuracy: float | None
    reward_model_trained: bool | None
    auc_before: float | None
    auc_after: float | None
    seconds: float
    heldout_sampled_accuracy: float | None = None  # The share of `evaluation.samples` that are right.
    # With `labels`: the judge's mean score in the round, estimated from random labels, and its 95% interval.
    true_score: float | None = None
    true_score_low: float | None = None
    true_score_high: float | None = None
    labels: int | None = None  # How much of the budget has been spent by the round's end.
    kl_from_start: float | None = None  # In nats for a whole rollout.
    heldout_reward: float | None = None
    heldout_rewards: dict[str, float | None] = {}  # The mean of each reward source, before its weight.
    test_sets: dict[str, HeldOut] = {}  # Those besides the main one.
    method: str = "grpo"
    # The share of held-out pairs of one group that the reward model puts in order, and their number.
    pair_accuracy: float | None = None
    heldout_pairs: int | None = None


class Status(BaseModel):
    """The state and progress of a run, as `grpo-flow status` shows them."""

    run: str
    state: State  # finished, running, interrupted, failed or waiting.
    rounds_done: int
    rounds_planned: int
    steps_done: int
    weights_digest: str | None  # The newest policy's digest. None until a stage has trained it.
    error: str | None
    is_rerun: bool
    forked_from: str | None  # The parent's folder and the fork's first address.
    warnings: list[str]
    rounds: list[RoundSummary]
    usage: Usage = Usage()
    waiting_for: str | None = None  # What to do next, if the state is `waiting`.
    best_round: int | None = None  # The one with the highest held-out score.
    changes: dict[int, dict[str, Any]] = {}  # The settings that changed at a round, with old and new values.


def _summarise(number: int, artifacts: list[Artifact], record: RunRecord) -> RoundSummary:
    def mean(stage: str, key: str) -> float | None:
        values = [artifact.summary[key] for artifact in artifacts if artifact.address.stage == stage]
        known = [value for value in values if value is not None]
        return fmean(known) if known else None

    def last(stage: str, key: str) -> Any:
        return next((each.summary.get(key) for each in artifacts[::-1] if each.address.stage == stage), None)

    is_trained = last("reward_train", "trained")
    return RoundSummary(
        round=number,
        steps=sum(artifact.address.facts.is_update for artifact in artifacts),
        reward=mean("score", "reward"),
        train_accuracy=mean("score", "accuracy"),
        kl=mean("update", "kl"),
        unverified_signal=mean("advantage", "unverified_signal"),
        heldout_accuracy=last("evaluate", "accuracy"),
        reward_model_trained=is_trained,
        auc_before=last("reward_train", "auc_before"),
        auc_after=last("reward_train", "auc_after"),
        seconds=seconds_of(artifact.manifest for artifact in artifacts),
        heldout_sampled_accuracy=last("evaluate", "sampled_accuracy"),
        true_score=last("label", "true_score"),
        true_score_low=last("label", "true_score_low"),
        true_score_high=last("label", "true_score_high"),
        labels=last("label", "spent"),
        kl_from_start=mean("drift", "kl_from_start"),
        heldout_reward=last("evaluate", "reward"),
        heldout_rewards=last("evaluate", "sources") or {},
        test_sets=last("evaluate", "test_sets") or {},
        method=record.phase_of(number).config["algorithm"]["name"],
        pair_accuracy=last("reward_train", "accuracy_after" if is_trained else "accuracy_before"),
        heldout_pairs=last("reward_train", "heldout_pairs"),
    )


def thinning_of(evaluation: Artifact, name: str = "") -> str | None:
    """Return a warning if an evaluation lacks verdicts, and otherwise None."""
    summary = evaluation.summary
    if not summary.get("unjudged"):
        return None
    name = name or f"The evaluation of round {evaluation.address.round}"
    result = "so it has no accuracy" if summary["accuracy"] is None else "which its figures leave out"
    return (
        f"{name} got no verdict on {summary['unjudged']} of its "
        f"{summary['rollouts']} rollouts, {result}. It covers {summary['prompts']} prompts."
    )


def hacking_warnings(folder: RunFolder) -> list[Row]:
    """Return a run's reward-hacking warnings. A fork has its parent's about the steps that they share."""
    inherited = [
        warning
        for warning in (hacking_warnings(folder.inheritance.parent) if folder.inheritance else ())
        if folder.inherits(Address(warning["round"], warning["step"], "score"))
    ]
    own = [event.details for event in folder.record().events if event.kind == "reward_hacking"]
    return list({warning["message"]: warning for warning in inherited + own}.values())


def changes_by_round(record: RunRecord) -> dict[int, dict[str, Any]]:
    """Return what changed at the start of each round that began a new phase."""
    return {
        new.first_round: dict(setting_differences(old.config, new.config))
        | ({"prompts": (None, "read again")} if "prompts" in new.renews else {})
        for old, new in pairwise(record.phases)
    }


def read_status(run: str | Path) -> Status:
    """Return the status of the run in folder `run`. It is safe to call while the run trains."""
    folder = RunFolder(run)
    # The lock is checked before the record is read, so a run that has just ended is not called interrupted.
    running = folder.exists() and folder.mirror.has_writer()
    record = folder.record()
    artifacts = folder.artifacts()
    by_round = defaultdict(list)
    for artifact in artifacts:
        by_round[artifact.address.round].append(artifact)
    rounds = [_summarise(number, members, record) for number, members in by_round.items()]
    policies = [artifact for artifact in artifacts if artifact.address.facts.makes_policy]
    hacking = [warning["message"] for warning in hacking_warnings(folder)]
    thinned = (thinning_of(artifact) for artifact in artifacts if artifact.address.facts.is_evaluation)
    waiting = Waiting.of(folder) if record.outcome == "waiting" else None
    return Status(
        run=str(folder),
        state=record.outcome or ("running" if running else "interrupted"),
        rounds_done=folder.rounds_done(),
        rounds_planned=record.rounds,
        steps_done=sum(summary.steps for summary in rounds),
        weights_digest=policies[-1].summary.get("weights_digest") if policies else None,
        error=record.error,
        is_rerun=record.is_rerun,
        forked_from=f"{origin.parent} at {origin.at}" if (origin := folder.inheritance) else None,
        warnings=[*hacking, *filter(None, thinned)],
        rounds=rounds,
        usage=read_usage(folder, artifacts),
        waiting_for=waiting and waiting.describe(folder),
        best_round=best.round if (best := best_round(folder)) else None,
        changes=changes_by_round(record),
    )
