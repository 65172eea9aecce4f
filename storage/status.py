"""How far a run has got, from its manifests alone."""

from collections import defaultdict
from pathlib import Path
from statistics import fmean
from typing import Literal

from pydantic import BaseModel

from .artifact import Artifact
from .lock import is_locked
from .run_folder import RunFolder

State = Literal["finished", "running", "interrupted", "failed"]


class RoundSummary(BaseModel):
    """The main figures of one round.

    A figure is None if its stage has not run. A figure that each step has is the mean over the round's steps.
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


def _summarise(number: int, artifacts: list[Artifact]) -> RoundSummary:
    def mean(stage: str, key: str) -> float | None:
        values = [artifact.summary[key] for artifact in artifacts if artifact.address.stage == stage]
        known = [value for value in values if value is not None]
        return fmean(known) if known else None

    trained = mean("reward_train", "trained")
    return RoundSummary(
        round=number,
        steps=sum(artifact.address.facts.is_update for artifact in artifacts),
        reward=mean("score", "reward"),
        train_accuracy=mean("score", "accuracy"),
        kl=mean("update", "kl"),
        unverified_signal=mean("advantage", "unverified_signal"),
        heldout_accuracy=mean("evaluate", "accuracy"),
        reward_model_trained=None if trained is None else bool(trained),
        auc_before=mean("reward_train", "auc_before"),
        auc_after=mean("reward_train", "auc_after"),
        seconds=sum(artifact.manifest.seconds for artifact in artifacts),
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
        warnings=[event.details["message"] for event in record.events if event.kind == "reward_hacking"],
        rounds=rounds,
    )
