"""A run's `run.json`: its configs, its plan, its parent and its events."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel, Field

from .address import Address
from .manifest import COPIED_PARENT, Document, now


class Event(BaseModel):
    """Something that happened to the run outside any stage."""

    at: datetime = Field(default_factory=now)
    kind: Literal[
        "settings_changed",
        "function_changed",
        "superseded",
        "pruned",
        "inexact_replay",
        "checkpoint_rebuilt",
        "reward_hacking",
        "worker_lost",
        "labels_imported",
        "steered",
        "detached",
    ]
    details: dict[str, Any]


class Parent(BaseModel):
    """The run from which a fork reads every artifact before `at`."""

    path: str
    relative_path: str  # The path from the fork, which still holds if the two are moved together.
    created_at: datetime  # This tells the parent apart from a later run in the same folder.
    # How many superseded attempts it had at the fork. Later ones may hold what the fork was made from.
    attempts: int
    at: str

    @property
    def is_copied(self) -> bool:
        """Whether the fork has been detached, and so holds its own copy of what they shared."""
        return self.relative_path == COPIED_PARENT


# What is made again before a phase's first round: the pinned prompts, the pinned classifiers and reward
# model, the trained reward model, and the labelled examples that it learns from.
Renewal = Literal["prompts", "scoring_models", "reward_model", "examples"]


class Phase(BaseModel):
    """A series of rounds with the same config. A change of settings between two rounds begins a new one."""

    config: dict[str, Any]
    round_ends_with: str  # The stage whose commit completes a round.
    first_round: int = 0
    renews: list[Renewal] = []


class RunRecord(Phase, Document):
    """A run's `run.json`: its newest phase, the earlier ones, its plan, its parent, and its events."""

    created_at: datetime = Field(default_factory=now)
    earlier_phases: list[Phase] = []
    rounds: int  # The target: the config's, or more after `advance`.
    parent: Parent | None = None
    is_rerun: bool = False  # A fork that stops after its first stage.
    evaluates: str | None = None  # If it holds the work of `evaluate`: a hash of what is evaluated, and how.
    advancing: tuple[int, int] | None = None  # An unfinished `advance`: the rounds added, and the target.
    functions: dict[str, str] = {}  # Setting of a user's function -> name@sha256 when last used.
    outcome: Literal["finished", "failed", "waiting"] | None = None
    error: str | None = None
    events: list[Event] = []

    @property
    def is_evaluation(self) -> bool:
        """Whether it holds the work of `evaluate`. Such a run is never trained."""
        return self.evaluates is not None

    @property
    def phases(self) -> list[Phase]:
        """Every phase, oldest first."""
        return [*self.earlier_phases, Phase(**{name: getattr(self, name) for name in Phase.model_fields})]

    def phase_of(self, round: int) -> Phase:
        """Return the phase that a round belongs to."""
        return next(phase for phase in (self, *self.earlier_phases[::-1]) if phase.first_round <= round)

    def steps_in(self, rounds: int) -> int:
        """Return how many steps there are in the first `rounds` rounds."""
        steps = 0
        for phase in (self, *self.earlier_phases[::-1]):
            own = max(0, rounds + 1 - max(1, phase.first_round))
            steps, rounds = steps + own * phase.config["steps_per_round"], rounds - own
        return steps

    def steps_done(self, address: Address) -> int:
        """Return how many steps of the whole run are complete once this step, or this round, is."""
        if address.step is None:
            return self.steps_in(address.round)
        return self.steps_in(address.round - 1) + address.step

    def ends_round(self, address: Address) -> bool:
        """Say whether the commit of this stage completes its round."""
        return address.step is None and address.stage == self.phase_of(address.round).round_ends_with


def phase_fields(phases: Sequence[Phase]) -> dict[str, Any]:
    """Return the fields of a `RunRecord` that has these phases."""
    return dict(phases[-1]) | {"earlier_phases": list(phases[:-1])}
