"""The worker that loads the user's code once, and forks a process for each call that is under way.

Processes, unlike threads, let a plain function wait beside others, be stopped, and have a seed of its own.
"""

import os
import signal
import sys
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, NamedTuple

import psutil

from ..config.toolset import Toolset
from ..rewards.concurrent_calls import event_loop
from ..rewards.problems import Problem
from .user_code import UserCode

GRACE_SECONDS = 1.0  # This lets a call stop at its alarm, so that its process and environment survive.
POLL_SECONDS = 0.1


class Job(NamedTuple):
    """A call of one of `UserCode`'s methods."""

    method: str
    arguments: tuple[Any, ...]
    seconds: float
    place: int | None = None  # The process that holds its environment. None takes any that is free.
    is_heavy: bool = False  # It computes, so only a few of its kind run at once.


class Ended(NamedTuple):
    """The reply to a job whose process is gone."""

    problem: Problem


class _OutOfTime(BaseException):
    pass


def _slow(job: Job) -> Problem:
    return Problem(f"took more than {job.seconds:g} s", "slow")


def _ring(*_: object) -> None:
    raise _OutOfTime


def _serve(code: UserCode, connection: Connection) -> None:
    signal.signal(signal.SIGALRM, _ring)
    event_loop.cache_clear()
    while True:
        job: Job = connection.recv()
        try:
            try:
                signal.setitimer(signal.ITIMER_REAL, job.seconds)
                reply = getattr(code, job.method)(*job.arguments)
            finally:
                signal.setitimer(signal.ITIMER_REAL, 0)
        except _OutOfTime:
            reply = _slow(job)
            event_loop.cache_clear()  # The old loop still holds the call, which must not go on.
        except BaseException as error:
            reply = Problem.of(error)
        sys.stdout.flush()
        connection.send(reply)


@dataclass
class _Process:
    pid: int
    connection: Connection
    deadline: float = 0.0


class _Host:
    def __init__(self, toolset: Toolset) -> None:
        self.code, self._limits = UserCode(toolset), toolset.limits
        self._max_heavy = self._limits.python.max_concurrency or len(os.sched_getaffinity(0))
        self._processes: dict[int, _Process] = {}

    def _send(self, place: int, job: Job) -> None:
        if place not in self._processes:
            ours, theirs = Pipe()
            sys.stdout.flush()
            if (pid := os.fork()) == 0:
                try:
                    _serve(self.code, theirs)
                finally:
                    os._exit(1)
            theirs.close()
            self._processes[place] = _Process(pid, ours)
        self._processes[place].deadline = time.monotonic() + job.seconds + GRACE_SECONDS
        with suppress(ConnectionError):  # `_reply` then finds that the process has ended.
            self._processes[place].connection.send(job)

    def end(self, place: int) -> int:
        """Kill a process, and return its exit code."""
        process = self._processes.pop(place)
        os.kill(process.pid, signal.SIGKILL)
        process.connection.close()
        return os.waitstatus_to_exitcode(os.waitpid(process.pid, 0)[1])

    def _reply(self, place: int, job: Job, has_replied: bool) -> list[Any]:
        """Return a list with the job's reply, or an empty one if it is still within its limits."""
        process, limit = self._processes[place], self._limits.memory_mb
        if psutil.Process(process.pid).memory_info().rss > limit * 2**20:
            problem = Problem(f"used more than {limit} MB of memory")
        elif has_replied:
            with suppress(EOFError, ConnectionError):
                return [process.connection.recv()]
            problem = Problem("ended its process")
        elif time.monotonic() > process.deadline:
            problem = _slow(job)
        else:
            return []
        self.end(place)
        return [Ended(problem)]

    def run(self, jobs: Sequence[Job]) -> Iterator[list[tuple[int, Any]]]:
        """Yield the replies that have arrived, each with its job's index. The list may be empty."""
        queues = [
            deque(each for each in enumerate(jobs) if each[1].is_heavy == heavy) for heavy in (False, True)
        ]
        busy: dict[int, tuple[int, Job]] = {}
        checked_at = time.monotonic()
        while busy or any(queues):
            has_room = sum(job.is_heavy for _, job in busy.values()) < self._max_heavy
            queue = queues[has_room and bool(queues[True])]
            if is_starting := bool(queue) and len(busy) < self._limits.workers:
                index, job = queue.popleft()
                free = next(place for place in range(len(busy) + 1) if place not in busy)
                busy[place := free if job.place is None else job.place] = index, job
                self._send(place, job)
            ready = wait(
                [self._processes[place].connection for place in busy], 0 if is_starting else POLL_SECONDS
            )
            if is_due := time.monotonic() - checked_at > POLL_SECONDS:
                checked_at = time.monotonic()
            replies = []
            for place, (index, job) in list(busy.items()):
                if (has_replied := self._processes[place].connection in ready) or is_due:
                    for reply in self._reply(place, job, has_replied):
                        replies.append((index, reply))
                        del busy[place]
            if replies or is_due:
                yield replies


_host: _Host


def load(toolset: Toolset) -> list[str]:
    """Import the user's code, and return the names of the rewards that need an environment's instance."""
    global _host
    _host = _Host(toolset)
    return _host.code.reward_names


def run(jobs: Sequence[Job]) -> Iterator[list[tuple[int, Any]]]:
    """Do the jobs side by side. A reply is the method's result, a `Problem`, or `Ended`."""
    return _host.run(jobs)
