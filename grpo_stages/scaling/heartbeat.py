"""Telling a worker that hangs from one that is busy.

A worker sends heartbeats while it is idle, or while its main thread keeps returning to Python. They stop when
it is stuck in a collective or a kernel, and when its process is frozen.
"""

import _thread
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count

from ray.experimental import internal_kv

BEAT_SECONDS = 1.0
_NAMESPACE = "grpo_flow"


class Heartbeat:
    """A thread that counts a worker's heartbeats under `key` in the cluster's key-value store.

    It must be created on the worker's main thread.
    """

    def __init__(self, key: str) -> None:
        self._is_watched = False
        self._has_run = False
        signal.signal(signal.SIGUSR2, self._note_running)
        threading.Thread(target=self._beat, args=(key,), daemon=True).start()

    def _note_running(self, *_: object) -> None:
        self._has_run = True

    def _beat(self, key: str) -> None:
        for number in count():
            if self._has_run or not self._is_watched:
                self._has_run = False
                internal_kv._internal_kv_put(key, str(number), namespace=_NAMESPACE)
            if self._is_watched:  # No real signal is sent, so this wakes no call that is blocked.
                _thread.interrupt_main(signal.SIGUSR2)
            time.sleep(BEAT_SECONDS)

    @contextmanager
    def watching(self, is_watched: bool) -> Iterator[None]:
        """If `is_watched`, send heartbeats inside the context only while the main thread makes progress."""
        self._is_watched = is_watched
        try:
            yield
        finally:
            self._is_watched = False


class Monitor:
    """The training process's view of the workers' beats, during one wait."""

    def __init__(self, keys: dict[str, str]) -> None:
        """Watch the workers in `keys`, which maps each worker's name to its heartbeat key."""
        self._keys = keys
        self._seen: dict[str, tuple[bytes | None, float]] = {}  # Its last beat, and when that was first seen.

    def silent(self, seconds: float) -> list[str]:
        """Return the workers that have sent a heartbeat before, but none for this many seconds."""
        now = time.monotonic()
        for name, key in self._keys.items():
            beat = internal_kv._internal_kv_get(key, namespace=_NAMESPACE)
            if name not in self._seen or self._seen[name][0] != beat:
                self._seen[name] = beat, now
        return [name for name, (beat, since) in self._seen.items() if beat and now - since > seconds]


def forget(key: str) -> None:
    """Remove a worker's beats from a cluster that may outlive the run."""
    internal_kv._internal_kv_del(key, namespace=_NAMESPACE)
