"""Running each stage as a Prefect task. A long run groups its tasks into subflows, which the UI can draw."""

import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from contextvars import copy_context
from typing import Any

from prefect import flow, task
from prefect.cache_policies import NO_CACHE
from prefect.context import FlowRunContext
from prefect.exceptions import FailedRun
from prefect.runtime import flow_run
from prefect.states import Cancelled, Completed, Failed, State

from ...grpo_stages.core.errors import WaitingForLabels
from ...grpo_stages.execution.job import Job, JobWrapper, RunJob
from ...grpo_stages.operations.opening import OpenRun
from ...storage import Address, Artifact, GrpoFlowError, RunRecord, first_line
from ..interrupts import interruptible, interrupts
from .backend import tasks_started

MAX_STEPS = 50  # The most steps whose tasks one flow run holds.
MIN_STEPS = 20  # Shorter rounds share a subflow, since each takes most of a second to start.


def as_task(perform: RunJob, job: Job) -> Artifact:
    """Perform a job as a task of the current flow run, with its inputs as the task's edges."""
    mistakes: list[GrpoFlowError] = []

    # Only the run folder says what is done, so Prefect neither caches nor stores a result.
    @task(name=job.stage.name, task_run_name=str(job.address), cache_policy=NO_CACHE, persist_result=False)
    def stage(inputs: dict[str, Any]) -> Any:
        tasks_started.append(str(flow_run.id))
        try:
            return interruptible(perform, job)
        except WaitingForLabels:  # This is no failure, and should not look like one.
            return Completed(name="Waiting", message="It waits for people's labels.")
        except GrpoFlowError as error:  # Its message says it all. Prefect would log a traceback too.
            mistakes.append(error)
            return Failed(message=first_line(error))

    with interrupts(held=True):
        try:
            artifact = stage(job.inputs)
        except FailedRun:
            if not mistakes:
                raise
        if mistakes:
            raise mistakes[0]
        if not isinstance(artifact, Artifact):
            raise WaitingForLabels
        return artifact


def part_of(address: Address, record: RunRecord) -> str:
    """Return the name of the subflow for an address: a round, a few short rounds, or a part of a long one."""
    round = address.round
    steps = record.steps_in(round) - record.steps_in(round - 1)
    if steps > MAX_STEPS:
        step = steps if address.step is None else max(1, address.step)
        first = step - (step - 1) % MAX_STEPS
        return f"round {round}, steps {first} to {min(steps, first + MAX_STEPS - 1)}"
    count = max(1, MIN_STEPS // steps)
    first = round - (round - 1) % count
    last = min(record.rounds, first + count - 1)
    return f"rounds {first} to {last}" if last > first else f"round {round}"


class _Subflow:
    """A subflow run that stays open, in a thread of its own, while other threads run tasks in it."""

    def __init__(self, name: str) -> None:
        self.running, self.is_passed = 0, False
        self.failure: State[Any] | None = None
        self._ending: Future[State[Any]] = Future()
        started: Future[FlowRunContext | None] = Future()

        @flow(name="steps", flow_run_name=name, persist_result=False)
        def steps() -> Any:
            started.set_result(FlowRunContext.get())
            return self._ending.result()

        def hold_open() -> None:
            try:
                steps(return_state=True)
            finally:
                if not started.done():  # The server refused it, so its tasks go into the main flow run.
                    started.set_result(None)

        tasks_started.append(str(flow_run.id))  # A subflow is also a task of its parent.
        self._thread = threading.Thread(target=copy_context().run, args=[hold_open], daemon=True)
        self._thread.start()
        self.context = started.result() or FlowRunContext.get()

    def end(self, state: State[Any]) -> None:
        if not self._ending.done():
            self._ending.set_result(self.failure or state)

    def join(self) -> None:
        self._thread.join()


class _Subflows:
    def __init__(self, record: RunRecord) -> None:
        self._record = record
        self._lock = threading.Lock()
        self.opened: dict[str, _Subflow] = {}

    def _enter(self, address: Address) -> _Subflow:
        with self._lock:
            if (name := part_of(address, self._record)) not in self.opened:
                self.opened[name] = _Subflow(name)
            parts, subflow = list(self.opened.values()), self.opened[name]
            if address.facts.is_update:  # Sampling may run ahead, but updates come in order.
                for earlier in parts[: parts.index(subflow)]:
                    earlier.is_passed = True
            subflow = parts[-1] if subflow.is_passed else subflow
            subflow.running += 1
            return subflow

    def _leave(self, subflow: _Subflow) -> None:
        with self._lock:
            subflow.running -= 1
            for each in self.opened.values():
                if each.is_passed and not each.running:
                    each.end(Completed())

    def wrap(self, perform: RunJob, job: Job) -> Artifact:
        if job.address.round == 0:
            return as_task(perform, job)
        subflow = self._enter(job.address)
        assert subflow.context is not None
        try:
            with subflow.context.model_copy():
                return as_task(perform, job)
        except WaitingForLabels:
            raise
        except Exception as error:
            subflow.failure = Failed(message=first_line(error))
            raise
        finally:
            self._leave(subflow)


@contextmanager
def as_tasks(opened: OpenRun) -> Iterator[JobWrapper]:
    """Yield a job wrapper that makes each stage a task, in subflows if many steps are left."""
    record = opened.folder.record()
    if record.steps_in(opened.rounds) - len(opened.folder.addresses("update")) <= MAX_STEPS:
        yield as_task
        return
    subflows = _Subflows(record)
    state: State[Any] = Cancelled(message="The run stopped before these steps were done.")
    try:
        yield subflows.wrap
        state = Completed()
    finally:
        for each in subflows.opened.values():
            each.end(state)
        for each in subflows.opened.values():
            each.join()
