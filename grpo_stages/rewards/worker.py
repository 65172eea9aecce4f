"""A process that makes calls under a time and a memory limit, and is replaced when one goes wrong.

The limits guard a run against accidents. They are no security sandbox.
"""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Generator
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any

import psutil

from ..core.cancelling import raise_if_cancelled
from .problems import Problem

START_SECONDS = 300.0
_POLL_SECONDS = 0.05


class WorkerError(Exception):
    """A call in a worker failed. The message is the text of its `problem`."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem.text)
        self.problem = problem


class Worker:
    """A child process that runs calls one at a time. `memory_mb` limits it and its children together."""

    def __init__(self, memory_mb: int | None, set_up: tuple[Any, ...]) -> None:
        """Prepare a worker, without starting its process.

        `set_up` is the first call of each new process, as a target and its arguments. Slow imports belong
        there.
        """
        self._memory_mb = memory_mb
        self._set_up = set_up
        self._live: tuple[subprocess.Popen[bytes], Connection] | None = None
        self._set_up_result: Any = None
        self._listed_at = 0.0  # When the process's children were last listed.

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

    def _check_memory(self, process: subprocess.Popen[bytes]) -> None:
        """Raise a `WorkerError` if the process and its children use too much memory.

        Listing the children is slow, so between two polls only the process itself is measured.
        """
        if self._memory_mb is None:
            return
        total = 0
        with suppress(psutil.Error):
            members = [psutil.Process(process.pid)]
            if time.monotonic() - self._listed_at >= _POLL_SECONDS:
                members += members[0].children(recursive=True)
                self._listed_at = time.monotonic()
            for member in members:
                total += member.memory_info().rss
        if total / 2**20 > self._memory_mb:
            raise WorkerError(Problem(f"used more than {self._memory_mb} MB of memory"))

    def _exchange(self, message: Any, seconds: float) -> tuple[str, Any]:
        assert self._live is not None
        raise_if_cancelled()
        process, connection = self._live
        deadline = time.monotonic() + seconds
        with suppress(EOFError, ConnectionError):
            connection.send(message)
            while True:
                has_replied = connection.poll(_POLL_SECONDS)
                self._check_memory(process)
                if has_replied:
                    return connection.recv()
                raise_if_cancelled()
                if process.poll() is not None:
                    raise EOFError
                if time.monotonic() > deadline:
                    raise WorkerError(Problem(f"took more than {seconds:g} s", "slow"))
        with suppress(subprocess.TimeoutExpired):
            process.wait(1)
        code = process.returncode or 0
        raise WorkerError(
            Problem(f"was killed by signal {-code}" if code < 0 else f"exited with code {code}")
        )

    def stream(self, target: str, *arguments: Any, seconds: float) -> Generator[Any, None, None]:
        """Call `module:function` in the worker, which must have been started, and yield what it yields.

        Each item may take `seconds`. A function that is no generator gives its result as the only item.
        """
        try:
            outcome, value = self._exchange((target, arguments), seconds)
            is_generator = outcome == "yielded"
            while outcome == "yielded":
                yield value
                outcome, value = self._exchange(None, seconds)
        except BaseException:
            self.stop()
            raise
        if outcome == "failed":
            raise WorkerError(value)
        if not is_generator:
            yield value

    def call(self, target: str, *arguments: Any, seconds: float) -> Any:
        """Call `module:function` in the worker, which must have been started, and return its result."""
        (result,) = self.stream(target, *arguments, seconds=seconds)
        return result

    def stop(self) -> None:
        """Kill the process and its process group, if it is running. `start` can then start a new one."""
        if self._live is not None:
            (process, connection), self._live = self._live, None
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.communicate()
            connection.close()
