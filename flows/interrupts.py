"""Making sure that Ctrl-C, SIGTERM and Prefect's Cancel end a run as an interruption.

Python can raise their exceptions at any line. A finalizer swallows them, some libraries turn them into errors
of their own, and in the middle of Prefect's bookkeeping they leave locks and contexts half released. So this
module records an interrupt and raises it again. Only Ctrl-C can be held back until the bookkeeping is done,
because inside a flow Prefect handles SIGTERM itself.
"""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..grpo_stages.execution.job import Job, RunJob
from ..storage import Artifact


class _State(threading.local):
    """The record of interrupts. Each thread has its own, since only the main thread gets signals."""

    interrupt: BaseException | None = None
    is_noting = False
    is_held = False


_state = _State()


def _on_signal(*_: object) -> None:
    is_first, _state.interrupt = _state.interrupt is None, KeyboardInterrupt()
    if not (_state.is_held and is_first):
        raise _state.interrupt


def _note_cancel(error: BaseException | None) -> None:
    """Record Prefect's Cancel as an interrupt, if it is this error or led to it.

    Prefect always installs its own SIGTERM handler, so a Cancel shows only in the exception that it raises.
    """
    while error is not None and _state.is_noting:
        if type(error).__name__ == "TerminationSignal":  # A direct run must not import Prefect's class.
            _state.interrupt = error
        error = error.__context__


def _raise_if_interrupted() -> None:
    if _state.interrupt is not None:
        raise _state.interrupt


@contextmanager
def interrupts(*, held: bool) -> Iterator[None]:
    """Raise a recorded interrupt from the block, even if the block swallowed it or raised another error.

    With `held`, the first Ctrl-C lets the block finish, and is raised afterwards.
    """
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
    """Record the interrupts that arrive during the block, so that none is lost.

    It replaces only Python's own `KeyboardInterrupt` handler, and leaves any other signal handler in place.
    It does nothing outside the main thread, or when it is already active.
    """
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
    """Run a job so that an interrupt stops it at once, even inside a block that holds interrupts back."""
    with interrupts(held=False):
        return perform(job)


@contextmanager
def repeating_lost_interrupts() -> Iterator[None]:
    """Send SIGTERM if a library swallows an interrupt. This is for an event loop, which runs no jobs."""
    report = sys.unraisablehook

    def on_swallowed(swallowed: Any) -> None:
        if isinstance(swallowed.exc_value, KeyboardInterrupt):
            threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGTERM)).start()
        else:
            report(swallowed)

    sys.unraisablehook = on_swallowed
    try:
        yield
    finally:
        sys.unraisablehook = report
