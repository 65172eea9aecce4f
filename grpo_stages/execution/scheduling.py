"""Running jobs side by side, with the results that they would have one after another.

The main thread takes the jobs in the plan's order, and is the only one that computes with models. A job that
mostly waits, for a judge or a disk, gets a thread of its own. It hands any work with models back to the main
thread, which does that between its own jobs.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from contextvars import copy_context
from dataclasses import dataclass, field, replace
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from ...storage import Address, Artifact
from ..core.cancelling import Cancelled, raise_if_cancelled, stop_request
from ..core.errors import WorkerLostError
from .job import Job, RunJob

T = TypeVar("T")
POLL_SECONDS = 0.05


@dataclass(eq=False)
class Pending:
    """A job in the background. The plan passes it on in place of its artifact."""

    job: Job
    earlier: list["Pending"]  # The jobs that were unfinished when it started.
    result: Future[Artifact] = field(default_factory=Future)
    holds_up_plan: bool = True


def _must_follow(job: Job, earlier: Job) -> bool:
    """Say whether a job must wait for an earlier one, although it does not take that one's artifact."""
    return (
        job.stage is earlier.stage
        or (job.address.facts.is_update and earlier.address.facts.is_checkpoint)
        or ("policy" in job.inputs and "sampler" in job.stage.needs and earlier.stage.keeps_sampler)
    )


def _pending_inputs(job: Job) -> list[Pending]:
    given: list[Any] = list(job.inputs.values())
    values = (each for value in given for each in (value if isinstance(value, list) else [value]))
    return [each for each in values if isinstance(each, Pending)]


def _with_artifacts(job: Job) -> Job:
    def artifact(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(artifact, value))
        return value.result.result() if isinstance(value, Pending) else value

    return replace(job, inputs={name: artifact(value) for name, value in job.inputs.items()})


class Scheduler:
    """Runs jobs in the foreground or the background. Use it as a context, which no thread outlives.

    After a failure, the jobs that are under way are finished, since their work may be paid for. After an
    interrupt they are cancelled.
    """

    def __init__(self) -> None:
        self._unfinished: list[Pending] = []
        self._for_main: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._stop = threading.Event()
        self._thread = threading.local()
        self.failed_at: Address | None = None  # The background job whose error was raised.

    def __enter__(self) -> None:
        self._stop, self.failed_at = threading.Event(), None

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        try:
            if error is None or isinstance(error, Exception):
                self._serve_until(lambda: all(each.result.done() for each in self._unfinished))
                # A failure here stops all of Ray's workers, so a job that then lost its own is not the cause.
                with suppress(*([WorkerLostError] if error else [])):
                    self._raise_first_failure()
        finally:
            self._stop.set()
            unfinished, self._unfinished, self._for_main = self._unfinished, [], SimpleQueue()
            wait([each.result for each in unfinished])

    @property
    def _current(self) -> Pending | None:
        return getattr(self._thread, "pending", None)

    @property
    def is_in_background(self) -> bool:
        """Whether the caller is a background job."""
        return self._current is not None

    def _raise_first_failure(self) -> None:
        for each in self._unfinished:
            if each.result.done() and (error := each.result.exception()):
                self.failed_at = each.job.address
                raise error

    def _serve_until(self, is_met: Callable[[], bool]) -> None:
        """Do the background jobs' work with models, until none is waiting and the condition holds."""
        with suppress(Empty):
            while True:
                self._for_main.get(block=not is_met())()

    def _wait_in_main(self, is_met: Callable[[], bool]) -> None:
        def has_failure() -> bool:
            return any(each.result.done() and each.result.exception() for each in self._unfinished)

        self._serve_until(lambda: is_met() or has_failure())
        self._raise_first_failure()
        self._unfinished = [
            each for each in self._unfinished if not each.result.done() or each.result.exception()
        ]

    def _wait_for(self, others: list[Pending]) -> None:
        if not self.is_in_background:
            return self._wait_in_main(lambda: all(each.result.done() for each in others))
        wait([each.result for each in others])
        if any(each.result.exception() for each in others):
            raise Cancelled  # The main thread raises the earlier job's error.
        return raise_if_cancelled()

    def wait_for_earlier(self, is_awaited: Callable[[Job], bool] = lambda _: True) -> None:
        """Wait for the background jobs that began before the caller, or for those of them that are chosen."""
        earlier = self._current.earlier if self._current else self._unfinished
        self._wait_for([each for each in earlier if is_awaited(each.job)])

    def _awaited_by(self, job: Job) -> list[Pending]:
        return _pending_inputs(job) + [each for each in self._unfinished if _must_follow(job, each.job)]

    def ready(self, job: Job) -> Job:
        """Wait until a job may start, and return it with artifacts for all its inputs."""
        self._wait_for(self._awaited_by(job))
        return _with_artifacts(job)

    def _wake_main(self) -> None:
        self._for_main.put(lambda: None)

    def _in_thread(self, perform: RunJob, pending: Pending, awaited: list[Pending]) -> None:
        self._thread.pending = pending
        stop_request.set(self._stop)
        try:
            self._wait_for(awaited)
            pending.job = _with_artifacts(pending.job)
            pending.result.set_result(perform(pending.job))
        except BaseException as error:
            pending.result.set_exception(error)
        pending.earlier = []  # Otherwise each job would keep all those before it in memory.
        self._wake_main()

    def start(self, perform: RunJob, job: Job) -> Pending:
        """Start a job in the background, and return once the plan may go on.

        The policy in memory moves on with the plan. So a job that takes the policy holds the plan up until
        its first `with_models` has ended.
        """
        self._wait_for([])
        awaited = [each for each in self._awaited_by(job) if not each.result.done()]
        pending = Pending(job, list(self._unfinished), holds_up_plan="policy" in job.inputs or not awaited)
        # With a copy of the context, the thread's Prefect task belongs to this flow run.
        arguments = self._in_thread, perform, pending, awaited
        threading.Thread(target=copy_context().run, args=arguments, daemon=True).start()
        self._unfinished.append(pending)
        self._wait_in_main(lambda: not pending.holds_up_plan or pending.result.done())
        return pending

    def note_begun(self) -> None:
        """Let the plan go on, if the caller is a background job that does not take the policy."""
        if (pending := self._current) and "policy" not in pending.job.inputs:
            pending.holds_up_plan = False
            self._wake_main()

    def with_models(self, work: Callable[[], T]) -> T:
        """Have the main thread do some work with models, and return its result."""
        if (pending := self._current) is None:
            return work()
        result: Future[T] = Future()

        def do() -> None:
            try:
                result.set_result(work())
                pending.holds_up_plan = False
            except Exception as error:
                result.set_exception(error)

        self._for_main.put(do)
        while not wait([result], POLL_SECONDS).done:
            raise_if_cancelled()
        return result.result()
