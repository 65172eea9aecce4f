"""Stopping a stage that runs in the background. Only the main thread gets Ctrl-C, so the others must look."""

import time
from contextvars import ContextVar
from threading import Event

# A background thread sets this to the event through which it is asked to stop.
stop_request: ContextVar[Event | None] = ContextVar("stop_request", default=None)


class Cancelled(BaseException):
    """Ends a background stage. It is no `Exception`, so nothing retries the work or records a failure."""


def raise_if_cancelled() -> None:
    """Raise `Cancelled` if this thread has been asked to stop."""
    if (request := stop_request.get()) and request.is_set():
        raise Cancelled


def sleep(seconds: float) -> None:
    """Sleep, and raise `Cancelled` as soon as this thread is asked to stop."""
    if (request := stop_request.get()) is None:
        time.sleep(seconds)
    elif request.wait(seconds):
        raise Cancelled
