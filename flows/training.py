"""The Prefect flows. Each stage that has work to do is a task, and its inputs are the task's edges."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from prefect import flow, get_run_logger
from prefect.runtime import flow_run

from ..grpo_stages.config import load_config
from ..grpo_stages.core.log import log
from ..grpo_stages.operations.forking import compare_with_parent, open_fork
from ..grpo_stages.operations.opening import OpenRun, open_to_advance, open_to_train, sets_rounds
from ..storage import Comparison, Status, read_status
from .reporting.status import outcome_lines
from .reporting.ui_artifacts import show_comparison
from .reporting.ui_run import run_in_view
from .running import drive
from .server.tasks import as_task, as_tasks


class _ToRunLog(logging.Handler):
    def __init__(self, reword: Callable[[str], str]) -> None:
        super().__init__()
        self._run_log, self._reword = get_run_logger(), reword

    def emit(self, record: logging.LogRecord) -> None:
        self._run_log.log(record.levelno, "%s", self._reword(record.getMessage()))


def _is_news(record: logging.LogRecord) -> bool:
    """Filter out Prefect's line on how each task ended. It would bury the log, or repeat an error."""
    return not record.getMessage().startswith(("Finished in state", "Task run failed with state"))


@contextmanager
def notices_in_run_log(reword: Callable[[str], str] = str) -> Iterator[None]:
    """Copy grpo-flow's log messages to the current flow run's log during the block. It may be nested."""
    if any(isinstance(handler, _ToRunLog) for handler in log.handlers):
        yield
        return
    handler, level, propagates = _ToRunLog(reword), log.level, log.propagate
    log.addHandler(handler)
    logging.getLogger("prefect.task_runs").addFilter(_is_news)
    log.setLevel(level or logging.INFO)
    log.propagate = False  # The run's log is shown on the console too, so each line would appear twice.
    try:
        yield
    finally:
        log.removeHandler(handler)
        logging.getLogger("prefect.task_runs").removeFilter(_is_news)
        log.setLevel(level)
        log.propagate = propagates


def run_stages(opened: OpenRun) -> None:
    """Run what is left of a rerun or an evaluation, with each stage as a Prefect task."""
    with notices_in_run_log():
        drive(opened, as_task)


def run_as_tasks(opened: OpenRun) -> Status:
    """Run what is left of an open run, with each stage as a Prefect task, and show its progress in the UI."""
    with notices_in_run_log(), run_in_view(opened) as show, as_tasks(opened) as in_task:
        drive(opened, in_task, show)
    status = read_status(str(opened.folder))
    get_run_logger().info("%s", status.waiting_for or " ".join(outcome_lines(status)))
    return status


def _name_after_folder() -> str:
    return Path(flow_run.parameters.get("into") or flow_run.parameters["run"]).name


@flow(name="train", flow_run_name=_name_after_folder, persist_result=False)
def train_flow(config: Any, run: str, overrides: list[str] | None = None) -> Status:
    """Start or resume the run in folder `run`. `config` is a file, a bundled name, a dict or a `Config`."""
    with open_to_train(run, load_config(config, overrides or ()), sets_rounds(overrides or ())) as opened:
        return run_as_tasks(opened)


@flow(name="advance", flow_run_name=_name_after_folder, persist_result=False)
def advance_flow(
    run: str, rounds: int | None = None, overrides: list[str] | None = None, new_prompts: bool = False
) -> Status:
    """Train `rounds` more rounds, or finish those that are planned. Overrides act from the next round on."""
    with open_to_advance(run, rounds, overrides or (), new_prompts=new_prompts) as opened:
        return run_as_tasks(opened)


@flow(name="rerun", flow_run_name=_name_after_folder, persist_result=False)
def rerun_flow(run: str, address: str, into: str, overrides: list[str] | None = None) -> Comparison:
    """Run one stage of `run` again, into the folder `into`."""
    with open_fork(run, address, into, overrides or (), is_rerun=True) as opened:
        run_stages(opened)
    comparison = compare_with_parent(opened.folder)
    show_comparison(comparison, into)
    return comparison


@flow(name="fork", flow_run_name=_name_after_folder, persist_result=False)
def fork_flow(run: str, at: str, into: str, overrides: list[str] | None = None) -> Status:
    """Run the stage `at` of `run` and all after it, in the folder `into`."""
    with open_fork(run, at, into, overrides or ()) as opened:
        return run_as_tasks(opened)
