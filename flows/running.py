"""Driving an open run under its progress bars and trackers, with or without Prefect."""

from ..grpo_stages.execution.executor import Executor
from ..grpo_stages.execution.job import JobWrapper
from ..grpo_stages.monitoring.trackers import tracking
from ..grpo_stages.operations.opening import OpenRun
from .interrupts import interruptible, noting_interrupts
from .reporting.progress import progress_bars


def drive(opened: OpenRun, *wrappers: JobWrapper) -> None:
    with noting_interrupts(), tracking(opened.folder, opened.config) as track, progress_bars(opened) as show:
        Executor(opened.folder, opened.config).run(opened.rounds, *wrappers, track, show, interruptible)
