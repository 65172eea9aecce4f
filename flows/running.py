"""Driving an open run under its progress bars and trackers, with or without Prefect."""

from ..grpo_stages.execution.executor import Executor
from ..grpo_stages.execution.job import JobWrapper
from ..grpo_stages.monitoring.hacking import HackingWatch
from ..grpo_stages.monitoring.trackers import tracking
from ..grpo_stages.monitoring.unscored import UnscoredWatch
from ..grpo_stages.operations.opening import OpenRun
from .interrupts import interruptible, noting_interrupts
from .reporting.progress import progress_bars


def drive(opened: OpenRun, *wrappers: JobWrapper) -> None:
    """Run what is left of an open run. The first of the wrappers is the innermost, nearest to the stage."""
    folder, config, rounds, plan = opened
    if not (folder.record().is_rerun or plan):
        watches = HackingWatch(folder, config.reward_hacking), UnscoredWatch(folder, config, rounds)
        wrappers = *(watch.wrap for watch in watches), *wrappers
    with noting_interrupts(), tracking(folder, config) as track, progress_bars(opened) as show:
        Executor(folder).run(rounds, *wrappers, track, show, interruptible, plan=plan)
