"""Making sure that Ctrl-C, SIGTERM and Prefect's Cancel end a run as an interruption.

Python raises them at any line. A finalizer swallows them, some libraries turn them into errors of their own,
and in the middle of Prefect's bookkeeping they leave locks and contexts half released. Only Ctrl-C can be
held back until that is done, since inside a flow SIGTERM is Prefect's.
"""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..grpo_stages.execution.job import Job, RunJob
from ..storage import Artifact


class _State(threading.local):
    """By thread, since only the main one gets signals."""

    interrupt: BaseException | None = None
    is_noting = False
    is_held = False


_state = _State()


def _on_signal(*_: object) -> None:
    is_first, _state.interrupt = _state.interrupt is None, KeyboardInterrupt()
    if not (_state.is_held and is_first):
        raise _state.interrupt


def _note_cancel(error: BaseException | None) -> None:
    """Prefect insists on its own SIGTERM handler, so a Cancel shows only in what it raised."""
    while error is not None and _state.is_noting:
        if type(error).__name__ == "TerminationSignal":  # By name, as a direct run loads no Prefect.
            _state.interrupt = error
        error = error.__context__


def _raise_if_interrupted() -> None:
    if _state.interrupt is not None:
        raise _state.interrupt


@contextmanager
def interrupts(*, held: bool) -> Iterator[None]:
    """However the block ends after an interrupt, it raises that. If `held`, a first Ctrl-C lets it finish."""
    before, _state.is_held = _state.is_held, held
    try:
        _raise_if_interrupted()
        yield
    except Exception as error:
        _note_cancel(error)
        _raise_if_interrupted()
        raise
    finally:
        _state.is_held = before
    if not before:
        _raise_if_interrupted()


@contextmanager
def noting_interrupts() -> Iterator[None]:
    """Leaves a handler that is not Python's own as it is."""
    if _state.is_noting or threading.current_thread() is not threading.main_thread():
        yield
        return
    watched = (signal.SIGINT, signal.SIGTERM)
    numbers = [number for number in watched if signal.getsignal(number) is signal.default_int_handler]
    report = sys.unraisablehook

    def on_swallowed(swallowed: Any) -> None:
        _note_cancel(swallowed.exc_value)
        if _state.interrupt is None or swallowed.exc_value is not _state.interrupt:
            report(swallowed)

    try:
        _state.is_noting, sys.unraisablehook = True, on_swallowed
        for number in numbers:
            signal.signal(number, _on_signal)
        with interrupts(held=False):
            yield
    finally:
        for number in numbers:
            signal.signal(number, signal.default_int_handler)
        _state.is_noting, _state.interrupt, sys.unraisablehook = False, None, report


def interruptible(perform: RunJob, job: Job) -> Artifact:
    with interrupts(held=False):
        return perform(job)
