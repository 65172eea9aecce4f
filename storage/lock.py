"""The lock that gives a run one writer at a time.

The OS holds the lock, so it is released when its process ends, even by a kill.
"""

import fcntl
import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from .errors import RunInUseError

LOCK = ".lock"
_PATIENCE_SECONDS = 0.3  # `is_locked` holds the lock for an instant, which must not refuse a writer.
_held: set[tuple[Path, int]] = set()


def _try_lock(file: IO[str], mode: int) -> bool:
    try:
        fcntl.flock(file, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextmanager
def hold_lock(folder: Path, name: object = None) -> Iterator[None]:
    """Hold the run's lock during the block. Raise `RunInUseError` if another writer has it.

    The lock is re-entrant within a thread, because the command line takes it before Prefect starts and the
    flow takes it again. `name` is what a message calls the run, if not by its folder.
    """
    owner = (folder.resolve(), threading.get_ident())
    if owner in _held:
        yield
        return
    with (folder / LOCK).open("a+") as file:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not _try_lock(file, fcntl.LOCK_EX):
            if time.monotonic() > deadline:
                file.seek(0)
                raise RunInUseError(
                    f"{name or folder} is in use by {file.read().strip() or 'another process'}. "
                    "Wait for it to end, stop it, or choose another run folder."
                )
            time.sleep(0.01)
        with suppress(OSError):  # The holder's name is only for messages, and a full disk may refuse it.
            file.truncate(0)
            os.write(file.fileno(), f"process {os.getpid()} on {socket.gethostname()}\n".encode())
        _held.add(owner)
        try:
            yield
        finally:
            _held.discard(owner)
            fcntl.flock(file, fcntl.LOCK_UN)  # A forked child would otherwise keep it.


def is_locked(folder: Path) -> bool:
    """Whether a writer holds the run's lock at this moment."""
    try:
        with (folder / LOCK).open() as file:
            return not _try_lock(file, fcntl.LOCK_SH)
    except FileNotFoundError:
        return False
