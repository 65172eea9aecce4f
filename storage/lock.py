"""One writer per run. The OS holds the lock, so it goes when its process does, however that ends."""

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
def hold_lock(folder: Path) -> Iterator[None]:
    """Re-entrant within a thread: the command line locks before Prefect starts, and the flow again."""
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
                    f"{folder} is in use by {file.read().strip() or 'another process'}. "
                    "Wait for it to end, stop it, or choose another run folder."
                )
            time.sleep(0.01)
        with suppress(OSError):  # Only a courtesy, which a full disk may deny.
            file.truncate(0)
            os.write(file.fileno(), f"process {os.getpid()} on {socket.gethostname()}\n".encode())
        _held.add(owner)
        try:
            yield
        finally:
            _held.discard(owner)
            fcntl.flock(file, fcntl.LOCK_UN)  # A forked child would otherwise keep it.


def is_locked(folder: Path) -> bool:
    try:
        with (folder / LOCK).open() as file:
            return not _try_lock(file, fcntl.LOCK_SH)
    except FileNotFoundError:
        return False
