"""Making sure that a Ctrl-C ends a run as an interruption, wherever it lands.

Python raises KeyboardInterrupt at any line. A finalizer swallows it, some libraries turn it into an error of
their own, and in the middle of Prefect's bookkeeping it leaves locks and contexts half released.
"""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from grpo_flow.grpo_stages.job import Job, Perform
from grpo_flow.storage.artifact import Artifact


class _Presses(threading.local):
    """By thread, since only the main one gets signals."""

    count = 0
    are_held = False


_presses = _Presses()


def _on_ctrl_c(*_: object) -> None:
    _presses.count += 1
    if not _presses.are_held or _presses.count > 1:
        raise KeyboardInterrupt


def _raise_if_pressed() -> None:
    if _presses.count:
        raise KeyboardInterrupt


@contextmanager
def ctrl_c(*, held: bool) -> Iterator[None]:
    """However the block ends after a Ctrl-C, it raises that. If `held`, a first one lets it finish."""
    before, _presses.are_held = _presses.are_held, held
    try:
        _raise_if_pressed()
        yield
    except Exception:
        _raise_if_pressed()
        raise
    finally:
        _presses.are_held = before
    if not before:
        _raise_if_pressed()


@contextmanager
def noting_ctrl_c() -> Iterator[None]:
    """Leaves a handler that is not Python's own as it is."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    signal.signal(signal.SIGINT, _on_ctrl_c)
    try:
        with ctrl_c(held=False):
            yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        _presses.count = 0


def interruptible(perform: Perform) -> Perform:
    def perform_until_ctrl_c(job: Job) -> Artifact:
        with ctrl_c(held=False):
            return perform(job)

    return perform_until_ctrl_c
