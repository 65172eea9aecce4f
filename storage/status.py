"""How far a run has got, from its manifests and verdicts."""

from collections import defaultdict
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

from pydantic import BaseModel

from .artifact import Artifact
from .labelling import Waiting
from .lock import is_locked
from .run_folder import RunFolder
from .usage import Usage, read_usage

State = Literal["finished", "running", "interrupted", "failed", "waiting"]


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
    heldout_sampled_accuracy: float | None = (
        None  # With `evaluation.samples`: the share of those that are right.
    )
    # With `labels`: the judge's mean score in the round, estimated from random labels, and its 95% interval.
    true_score: float | None = None
    true_score_low: float | None = None
    true_score_high: float | None = None
    labels: int | None = None  # How much of the budget has been spent by the round's end.
    kl_from_start: float | None = None  # In nats for a whole rollout.


class Status(BaseModel):
    """The state and progress of a run, as `grpo-flow status` shows them."""

    run: str
    state: State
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


def _summarise(number: int, artifacts: list[Artifact]) -> RoundSummary:
    def mean(stage: str, key: str) -> float | None:
        values = [artifact.summary[key] for artifact in artifacts if artifact.address.stage == stage]
        known = [value for value in values if value is not None]
        return fmean(known) if known else None

    def last(stage: str, key: str) -> Any:
        return next((each.summary.get(key) for each in artifacts[::-1] if each.address.stage == stage), None)

    return RoundSummary(
        round=number,
        steps=sum(artifact.address.facts.is_update for artifact in artifacts),
        reward=mean("score", "reward"),
        train_accuracy=mean("score", "accuracy"),
        kl=mean("update", "kl"),
        unverified_signal=mean("advantage", "unverified_signal"),
        heldout_accuracy=last("evaluate", "accuracy"),
        reward_model_trained=last("reward_train", "trained"),
        auc_before=last("reward_train", "auc_before"),
        auc_after=last("reward_train", "auc_after"),
        seconds=sum(artifact.manifest.seconds for artifact in artifacts),
        heldout_sampled_accuracy=last("evaluate", "sampled_accuracy"),
        true_score=last("label", "true_score"),
        true_score_low=last("label", "true_score_low"),
        true_score_high=last("label", "true_score_high"),
        labels=last("label", "spent"),
        kl_from_start=mean("drift", "kl_from_start"),
    )


def thinning_of(evaluation: Artifact) -> str | None:
    """Return a warning if an evaluation lacks verdicts, and otherwise None."""
    summary = evaluation.summary
    if not summary.get("unjudged"):
        return None
    result = "so it has no accuracy" if summary["accuracy"] is None else "which its figures leave out"
    return (
        f"The evaluation of round {evaluation.address.round} got no verdict on {summary['unjudged']} of its "
        f"{summary['rollouts']} rollouts, {result}. It covers {summary['prompts']} prompts."
    )


def rounds_done(folder: RunFolder) -> int:
    """Return the number of the last round that is complete, or 0 if there is none."""
    ends = folder.addresses(folder.record().round_ends_with)
    return max((address.round for address in ends if address.step is None), default=0)


def read_status(run: str | Path) -> Status:
    """Return the status of the run in folder `run`. It is safe to call while the run trains."""
    folder = RunFolder(run)
    # The lock is checked before the record is read, so a run that has just ended is not called interrupted.
    running = folder.exists() and is_locked(folder.path)
    record = folder.record()
    artifacts = folder.artifacts()
    by_round = defaultdict(list)
    for artifact in artifacts:
        by_round[artifact.address.round].append(artifact)
    rounds = [_summarise(number, members) for number, members in by_round.items()]
    policies = [artifact for artifact in artifacts if artifact.address.facts.makes_policy]
    hacking = [event.details["message"] for event in record.events if event.kind == "reward_hacking"]
    thinned = (thinning_of(artifact) for artifact in artifacts if artifact.address.facts.is_evaluation)
    waiting = Waiting.of(folder) if record.outcome == "waiting" else None
    return Status(
        run=str(folder.path),
        state=record.outcome or ("running" if running else "interrupted"),
        rounds_done=rounds_done(folder),
        rounds_planned=record.rounds,
        steps_done=sum(summary.steps for summary in rounds),
        weights_digest=policies[-1].summary.get("weights_digest") if policies else None,
        error=record.error,
        is_rerun=record.is_rerun,
        forked_from=f"{origin.parent.path} at {origin.at}" if (origin := folder.inheritance) else None,
        warnings=[*hacking, *filter(None, thinned)],
        rounds=rounds,
        usage=read_usage(folder, artifacts),
        waiting_for=waiting and waiting.describe(folder),
    )
