"""The commands, as Python functions."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from grpo_flow.flows.progress import progress_bars
from grpo_flow.grpo_stages.check import check_config
from grpo_flow.grpo_stages.config_loading import load_config
from grpo_flow.grpo_stages.execute import Executor
from grpo_flow.grpo_stages.export import export
from grpo_flow.grpo_stages.opening import OpenRun, open_to_advance, open_to_train
from grpo_flow.storage import Status, read_status

__all__ = ["advance", "check", "export", "train"]


def check(config: str | Path, overrides: Sequence[str] = ()) -> dict[str, Any]:
    """What `grpo-flow check --json` prints. Loads no weights, and writes nothing."""
    return check_config(load_config(config, overrides))


def _default_run(config: str | Path) -> Path:
    return Path("runs", Path(config).stem)


def _run_directly(opened: OpenRun) -> None:
    with progress_bars(opened) as show:
        Executor(opened.folder, opened.config).run(opened.rounds, show)


def train(
    config: str | Path, run: str | Path | None = None, overrides: Sequence[str] = (), *, direct: bool = False
) -> Status:
    """Start a run, or resume it. `overrides` are KEY=VALUE, and `direct` leaves Prefect out."""
    run = _default_run(config) if run is None else run
    # Opened here as well as in the flow, so that a refusal does not wait for Prefect to start.
    with open_to_train(run, load_config(config, overrides)) as opened:
        if direct or opened.folder.record().outcome == "finished":
            _run_directly(opened)
        else:
            from grpo_flow.flows.backend import prefect_backend
            from grpo_flow.flows.training import train_flow

            with prefect_backend():
                train_flow(str(config), str(opened.folder.path), list(overrides))
    return read_status(run)


def advance(
    run: str | Path, rounds: int | None = None, overrides: Sequence[str] = (), *, direct: bool = False
) -> Status:
    """Train `rounds` more rounds with the run's own settings, or finish those that are planned."""
    with open_to_advance(run, rounds, overrides) as opened:
        if direct or opened.folder.record().outcome == "finished":
            _run_directly(opened)
        else:
            from grpo_flow.flows.backend import prefect_backend
            from grpo_flow.flows.training import advance_flow

            with prefect_backend():
                advance_flow(str(opened.folder.path), rounds, list(overrides))
    return read_status(run)
