"""A process that makes calls under a time and a memory limit, and is replaced when one goes wrong.

The limits guard a run against accidents. They are no security sandbox.
"""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any

import psutil

START_SECONDS = 300.0
_POLL_SECONDS = 0.05


class WorkerError(Exception):
    """A call in a worker failed.

    The message is a sentence without its subject, such as "raised ValueError: ..." or "took more than 5 s".
    """


class Worker:
    """A child process that runs calls one at a time. `memory_mb` limits it and its children together."""

    def __init__(self, memory_mb: int, set_up: tuple[Any, ...]) -> None:
        """Prepare a worker, without starting its process.

        `set_up` is the first call of each new process, as a target and its arguments. Slow imports belong
        there.
        """
        self._memory_mb = memory_mb
        self._set_up = set_up
        self._live: tuple[subprocess.Popen[bytes], Connection] | None = None
        self._set_up_result: Any = None

    def start(self) -> Any:
        """Start the process unless it is running, and return the result of its set-up call."""
        if self._live is None:
            ours, theirs = Pipe()
            with theirs:
                process = subprocess.Popen(
                    [sys.executable, "-P", "-m", f"{__package__}.worker_process", str(theirs.fileno())],
                    stdin=subprocess.PIPE,  # This closes when our process ends, even by a kill.
                    stdout=2,  # What a function prints must not get into our JSON.
                    pass_fds=[theirs.fileno()],
                    env={"PYTHONHASHSEED": "0", **os.environ},
                    start_new_session=True,  # Its own group lets us kill it with all that it starts.
                )
            self._live = process, ours
            try:
                self._set_up_result = self.call(*self._set_up, seconds=START_SECONDS)
            except WorkerError:
                self.stop()
                raise
        return self._set_up_result

    def _memory_in_use_mb(self, process: subprocess.Popen[bytes]) -> float:
        total = 0
        with suppress(psutil.Error):
            root = psutil.Process(process.pid)
            for member in [root, *root.children(recursive=True)]:
                total += member.memory_info().rss
        return total / 2**20

    def _exchange(self, request: tuple[Any, ...], seconds: float) -> tuple[bool, Any]:
        assert self._live is not None
        process, connection = self._live
        deadline = time.monotonic() + seconds
        with suppress(EOFError, ConnectionError):
            connection.send(request)
            while not connection.poll(_POLL_SECONDS):
                if process.poll() is not None:
                    raise EOFError
                if self._memory_in_use_mb(process) > self._memory_mb:
                    raise WorkerError(f"used more than {self._memory_mb} MB of memory")
                if time.monotonic() > deadline:
                    raise WorkerError(f"took more than {seconds:g} s")
            return connection.recv()
        with suppress(subprocess.TimeoutExpired):
            process.wait(1)
        code = process.returncode or 0
        raise WorkerError(f"was killed by signal {-code}" if code < 0 else f"exited with code {code}")

    def call(self, target: str, *arguments: Any, seconds: float) -> Any:
        """Call `module:function` in the worker, which must have been started."""
        try:
            succeeded, value = self._exchange((target, arguments), seconds)
        except BaseException:
            self.stop()
            raise
        if not succeeded:
            raise WorkerError(value)
        return value

    def stop(self) -> None:
        """Kill the process and its process group, if it is running. `start` can then start a new one."""
        if self._live is not None:
            (process, connection), self._live = self._live, None
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.communicate()
            connection.close()
