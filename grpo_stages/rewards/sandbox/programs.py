"""Running one Python program under limits on its time, memory, processes and output."""

import json
import math
import os
import select
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from typing import IO, Any, NamedTuple

import psutil

from ....storage import UserError
from ...config import CodeLimits
from . import bubblewrap

WAITING_FACTOR = 3
POLL_SECONDS = 0.2


class Outcome(NamedTuple):
    """What a program printed. `failure` says how it went wrong, as in "exited with code 1"."""

    output: str
    errors: str
    failure: str | None


def _memory_file(content: str = "") -> IO[bytes]:
    file = os.fdopen(os.memfd_create("sandbox"), "w+b")
    file.write(content.encode(errors="replace"))
    file.seek(0)
    return file


def _kernel_limits(limits: CodeLimits) -> dict[str, tuple[int, int]]:
    sizes = {
        "RLIMIT_AS": limits.program_memory_mb * 2**20,
        "RLIMIT_FSIZE": _max_output(limits),
        "RLIMIT_CORE": 0,
    }
    if limits.sandbox:  # Outside it, the kernel would count all of the user's processes.
        sizes["RLIMIT_NPROC"] = limits.max_processes
    seconds = math.ceil(limits.cpu_seconds)
    return {name: (size, size) for name, size in sizes.items()} | {"RLIMIT_CPU": (seconds, seconds + 1)}


def _max_output(limits: CodeLimits) -> int:
    return math.ceil(limits.max_output_mb * 2**20)


class Program:
    """A process that `started` has started."""

    def __init__(self, limits: CodeLimits, process: subprocess.Popen[bytes], files: list[IO[bytes]]) -> None:
        self._limits, self._process, self._files = limits, process, files
        self._deadline = time.monotonic() + WAITING_FACTOR * math.ceil(limits.cpu_seconds)

    def _memory_mb(self) -> float:
        """Add up its processes, since the kernel limits only each by itself."""
        total = 0
        with suppress(psutil.Error):
            first = psutil.Process(self._process.pid)
            for member in (first, *first.children(recursive=True)):
                with suppress(psutil.Error):
                    total += member.memory_full_info().pss
        return total / 2**20

    def broken_limit(self) -> str | None:
        """Say which limit it has passed so far, if any."""
        limits, code = self._limits, self._process.poll()
        if any(os.fstat(file.fileno()).st_size >= _max_output(limits) for file in self._files):
            return f"printed more than {limits.max_output_mb:g} MB"
        if code in (-signal.SIGXCPU, 128 + signal.SIGXCPU) or (
            code is None and time.monotonic() > self._deadline
        ):
            return f"took more than {limits.cpu_seconds:g} s"
        return None

    def wait(self, *partners: "Program", seconds: float = math.inf) -> Outcome:
        """Wait until it ends, or until it or one of the programs that it talks to passes a limit."""
        broken, until = None, time.monotonic() + seconds
        with ExitStack() as stack:
            ending = select.poll()
            if self._process.poll() is None:
                ending.register(handle := os.pidfd_open(self._process.pid))
                stack.callback(os.close, handle)
            while self._process.poll() is None and not broken and time.monotonic() < until:
                for each in () if ending.poll(1000 * POLL_SECONDS) else (self, *partners):
                    broken = broken or each.broken_limit()
                    if each._memory_mb() > each._limits.program_memory_mb:
                        broken = f"used more than {each._limits.program_memory_mb} MB of memory"
        for each in (self, *partners):
            broken = broken or each.broken_limit()
        code, size = self._process.poll(), _max_output(self._limits)
        output, errors = (os.pread(file.fileno(), size, 0).decode(errors="replace") for file in self._files)
        return Outcome(output, errors, broken or (f"exited with code {code}" if code else None))


@contextmanager
def started(
    limits: CodeLimits, role: str, arguments: dict[str, Any], stdin: str = "", descriptors: Sequence[int] = ()
) -> Iterator[Program]:
    """Start a function of `sandboxed/roles.py`. It is killed at the end, with all that it has started."""
    user = bubblewrap.spare_user() if limits.sandbox else None
    job = {"user": user, "limits": _kernel_limits(limits), "role": role, "arguments": arguments}
    with ExitStack() as stack:
        job_file, given, *files = (
            stack.enter_context(_memory_file(each)) for each in (json.dumps(job), stdin, "", "")
        )
        if limits.sandbox:
            wrapper, folder = (
                bubblewrap.command(4 * _max_output(limits), changes_user=user is not None),
                "/tmp",
            )
        else:
            wrapper, folder = [], stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        process = subprocess.Popen(
            [*wrapper, *bubblewrap.PYTHON, str(job_file.fileno())],
            stdin=given,
            stdout=files[0],
            stderr=files[1],
            pass_fds=[job_file.fileno(), *descriptors],
            cwd=folder,
            env=bubblewrap.ENVIRONMENT | {"HOME": folder},
            start_new_session=True,  # It has no terminal to write to, and can be killed as a group.
        )
        try:
            yield Program(limits, process, files)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def run_program(limits: CodeLimits, code: str, stdin: str = "") -> Outcome:
    """Run Python code as a script."""
    with started(limits, "program", {"code": code}, stdin) as program:
        return program.wait()


@cache
def require_working(limits: CodeLimits) -> None:
    """Raise a `UserError` unless a harmless program runs. Otherwise every rollout would fail in silence."""
    outcome = run_program(limits, "import decimal")
    if outcome.failure:
        cause = outcome.errors.strip().rpartition("\n")[2] or outcome.failure
        cure = (
            bubblewrap.CURE
            if cause.startswith("bwrap")
            else "Raise its limits, or check that Python's files can be read by all users."
        )
        raise UserError(f"The sandbox cannot run a program here ({cause}). {cure}")
