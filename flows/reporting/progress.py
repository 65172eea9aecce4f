"""What a person sees while a run trains: bars on a terminal, and a line for each step in a log."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from ...grpo_stages.core.log import log
from ...grpo_stages.execution.job import Job, JobWrapper, RunJob
from ...grpo_stages.operations.opening import OpenRun
from ...storage import Artifact
from ...storage.status import thinning_of
from .display import console, describe_step
from .heldout import describe_heldout


class Pace:
    """Estimates the time that a run has left, from the steps that this process has done."""

    def __init__(self, total: int) -> None:
        self._total = total
        self._first_step: tuple[float, int] | None = None  # Its start time, and the steps done before it.

    def begin(self, done: int) -> None:
        """Note that a step begins, after `done` others. Only the first call counts."""
        self._first_step = self._first_step or (time.monotonic(), done)

    def time_left(self, done: int) -> timedelta:
        """Return how long the remaining steps will take, once `done` steps are complete."""
        began, done_before = self._first_step or (time.monotonic(), done)
        seconds = (time.monotonic() - began) / max(1, done - done_before) * (self._total - done)
        return timedelta(seconds=round(seconds))


class _Tracker:
    def __init__(self, opened: OpenRun, progress: Progress) -> None:
        self._progress = progress
        self._record, self._is_training = opened.folder.record(), opened.plan is None
        self._total = self._record.steps_in(opened.rounds)
        self._steps_bar = progress.add_task("run", total=self._total, note="", visible=self._is_training)
        self._round_bar = progress.add_task("round 0", note="")
        self._folder = opened.folder
        self._position = (0, 0.0)
        self._pace = Pace(self._total)

    def before(self, job: Job) -> None:
        address = job.address
        if address.position < self._position:  # It runs in the background, or after a later step's sampling.
            return
        is_first, self._position = self._position == (0, 0), address.position
        earlier, whole = self._record.steps_in(address.round - 1), self._record.steps_in(address.round)
        in_round = whole - earlier if address.step is None else max(0, address.step - 1)
        done, title = earlier + in_round, f"round {address.round}" if self._is_training else "evaluation"
        if address.step is not None:
            self._pace.begin(done)
        if not address.step or is_first:
            self._progress.update(self._steps_bar, completed=done)
        self._progress.update(
            self._round_bar,
            description=title,
            completed=in_round,
            total=whole - earlier or None,
            note=address.stage,
        )

    def after(self, artifact: Artifact) -> None:
        address, summary = artifact.address, artifact.summary
        if address.facts.is_update:
            done = self._record.steps_done(address)
            note = f"{describe_step(self._folder, artifact, '  ')}  {self._pace.time_left(done)} left"
            self._progress.update(self._steps_bar, completed=done, note=note)
            if not console.is_terminal:
                console.print(f"step {done}/{self._total}  {note}")
        elif address.facts.is_evaluation and self._is_training:
            when = f"Round {address.round}" + (f", step {address.step}" if address.step else "")
            console.print(describe_heldout(f"{when}: held-out", summary))
            if warning := thinning_of(artifact):
                log.warning("%s", warning)

    def wrap(self, perform: RunJob, job: Job) -> Artifact:
        self.before(job)
        artifact = perform(job)
        self.after(artifact)
        return artifact


@contextmanager
def progress_bars(opened: OpenRun) -> Iterator[JobWrapper]:
    """Yield a job wrapper that shows progress: bars on a terminal, and otherwise a line for each step."""
    columns = [
        TextColumn("{task.description}"),
        BarColumn(bar_width=14),
        MofNCompleteColumn(),
        TextColumn("{task.fields[note]}", markup=False),
    ]
    with Progress(
        *columns, console=console, transient=True, refresh_per_second=2, disable=not console.is_terminal
    ) as progress:
        yield _Tracker(opened, progress).wrap
