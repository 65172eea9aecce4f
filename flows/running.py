"""Driving an open run under its progress bars and trackers, with or without Prefect."""

from grpo_flow.flows.interrupts import interruptible, noting_interrupts
from grpo_flow.flows.progress import progress_bars
from grpo_flow.grpo_stages.execute import Executor
from grpo_flow.grpo_stages.job import Wrap
from grpo_flow.grpo_stages.opening import OpenRun
from grpo_flow.grpo_stages.trackers import tracking


def drive(opened: OpenRun, *wrappers: Wrap) -> None:
    with noting_interrupts(), tracking(opened.folder, opened.config) as track, progress_bars(opened) as show:
        Executor(opened.folder, opened.config).run(opened.rounds, *wrappers, track, show, interruptible)
