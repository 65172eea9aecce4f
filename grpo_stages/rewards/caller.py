"""Getting a value for every rollout from something that can fail: a user's function, or a language model.

A call that fails is made again after a pause, and what has succeeded is never asked again. A batch that
keeps failing is split into its groups, and no further, because a value may depend on the rest of its group.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from typing import Any, NamedTuple

from ...storage import UserError
from ..config import CallLimits
from ..core.log import log
from .outputs import NAN, RewardInput, RewardValue, TrainerState, by_group
from .problems import Problem
from .worker import Worker, WorkerError

FIRST_PAUSE_SECONDS = 0.5
MAX_TIMEOUTS_IN_A_ROW = 3  # After that many, it has hung, and the rest of the batch is not tried.
PASSES_WHILE_OTHERS_SUCCEED = 3
GRACE_SECONDS = 0.5  # This lets an async call report its own time-out before its worker is killed.
PAID_CONCURRENCY, FREE_CONCURRENCY = 8, 64
Call = list[RewardInput]


class Reply(NamedTuple):
    """What one call gave: a value for each of its rollouts, or a problem."""

    values: list[RewardValue] | Problem
    reason: str | None = None
    input_tokens: int = 0
    output_tokens: int = 0


class Request(NamedTuple):
    """How to make the calls for one batch."""

    progress: TrainerState
    keep: Callable[[Call, Reply], None] = lambda *_: None  # It is given each reply as it arrives.
    is_paid: bool = False  # If so, no call is made only to find out which rollout causes a failure.
    call_size: int | None = None  # The most rollouts in one call of a function that takes a batch.


class Caller(ABC):
    """Makes calls in a worker process of its own. `name` begins its error messages."""

    def __init__(self, name: str, limits: CallLimits, set_up: tuple[Any, ...]) -> None:
        self.name, self.limits = name, limits
        self._worker = Worker(limits.memory_mb, set_up)
        self.splits_at_once = False  # A whole batch has timed out, so later ones are sent group by group.

    @abstractmethod
    def start(self) -> set[str]:
        """Start the worker unless it is running, and return the data columns that the calls require."""

    @abstractmethod
    def first_calls(self, outputs: Sequence[RewardInput], request: Request) -> list[Call]:
        """Divide a batch into calls."""

    @abstractmethod
    def attempt(self, calls: list[Call], request: Request) -> Generator[tuple[int, Reply], None, None]:
        """Make each call once, and yield its index and its reply as that arrives."""

    def _concurrency(self, request: Request) -> int:
        """Return how many calls may be under way. With a budget, a kill loses at most a group's calls."""
        paid = min(PAID_CONCURRENCY, request.call_size or PAID_CONCURRENCY)
        return self.limits.max_concurrency or (paid if request.is_paid else FREE_CONCURRENCY)

    def _side_by_side(
        self, count: int, target: str, arguments: Callable[[list[int]], tuple[Any, ...]]
    ) -> Generator[tuple[int, Any], None, None]:
        """Yield the results of `count` calls, which `target` makes with `as_they_finish`.

        If the worker dies, the oldest open call gets the blame, and a new worker makes the others.
        """
        left, seconds = list(range(count)), self.limits.timeout_seconds
        while left:
            self.start()
            sent, still_open = left, dict.fromkeys(left)
            try:
                stream = self._worker.stream(
                    target, *arguments(sent), seconds, seconds=seconds + GRACE_SECONDS
                )
                with closing(stream):
                    for place, result in stream:
                        del still_open[sent[place]]
                        yield sent[place], result
                return
            except WorkerError as error:
                left, is_slow = list(still_open)[1:], error.problem.kind == "slow"
                problem = Problem(f"took more than {seconds:g} s", "slow") if is_slow else error.problem
                yield from ((index, problem) for index in list(still_open)[:1])

    def __call__(self, outputs: Sequence[RewardInput], request: Request) -> list[RewardValue]:
        """Return a value for each rollout.

        With `on_error: stop`, a failure that outlasts the retries raises a `UserError`. Otherwise it is
        returned in the values of that call's rollouts.
        """
        values = _Batch(self, request).complete(self.first_calls(outputs, request)) if outputs else {}
        return [values[output.rollout_id] for output in outputs]

    def close(self) -> None:
        """Stop the worker process. A later call starts a new one."""
        self._worker.stop()


def _pauses(total_seconds: float) -> Iterator[float]:
    pause = FIRST_PAUSE_SECONDS
    while total_seconds > 0:
        yield min(pause, total_seconds)
        total_seconds, pause = total_seconds - pause, 2 * pause


class _Batch:
    """The attempts to get one batch's values."""

    def __init__(self, caller: Caller, request: Request) -> None:
        self._caller, self._request = caller, request
        self._stops = caller.limits.on_error == "stop"
        self._values: dict[str, RewardValue] = {}
        self._timeouts = 0  # How many calls in a row have timed out.

    def _stop(self, call: Call, text: str) -> UserError:
        where = f"rollout {call[0].rollout_id}: {call[0].text[:200]!r}"
        where = where if len(call) == 1 else f"the {len(call)} rollouts from {call[0].rollout_id} on"
        limits = ", or raise its `timeout_seconds` or `memory_mb`," if "more than" in text else ""
        return UserError(
            f"{self._caller.name} {text} on {where}.\n"
            f"Fix it{limits} and run the same command again: no rollout and no verdict is lost. "
            "With `on_error: skip`, a rollout on which it fails is left unscored."
        )

    def _try(self, calls: list[Call], *, keeps: bool = True) -> list[tuple[Call, Problem]]:
        """Make each call once, and return those that failed. Without `keeps`, the values are thrown away."""
        slow = Problem(f"took more than {self._caller.limits.timeout_seconds:g} s", "slow")
        failed = dict.fromkeys(range(len(calls)), slow)
        if not calls or self._timeouts >= MAX_TIMEOUTS_IN_A_ROW:
            return [(call, slow) for call in calls]
        with closing(self._caller.attempt(calls, self._request)) as replies:
            for index, reply in replies:
                if keeps:
                    self._take(calls[index], reply)
                if not isinstance(reply.values, Problem):
                    del failed[index]
                    self._timeouts = 0
                    continue
                if reply.values.kind == "refused":
                    raise UserError(f"{self._caller.name} {reply.values.text}")
                failed[index] = reply.values
                self._timeouts += reply.values.kind == "slow"
                if self._timeouts >= MAX_TIMEOUTS_IN_A_ROW:
                    break
        return [(calls[index], problem) for index, problem in failed.items()]

    def _take(self, call: Call, reply: Reply) -> None:
        self._request.keep(call, reply)
        if not isinstance(reply.values, Problem):
            for output, value in zip(call, reply.values, strict=True):
                if value.error and value != NAN and self._stops:
                    raise self._stop([output], value.error)
                self._values[output.rollout_id] = value

    def _again(self, failures: list[tuple[Call, Problem]], pause: float) -> list[tuple[Call, Problem]]:
        """Wait, and repeat the calls whose failure may pass."""
        passing = [(call, problem) for call, problem in failures if problem.kind == "passing"]
        pause = max(
            pause, *(min(each.wait_seconds, self._caller.limits.retry_seconds) for _, each in passing)
        )
        log.info("%s %s. Trying again in %g s.", self._caller.name, passing[0][1].text, pause)
        time.sleep(pause)
        lasting = [failure for failure in failures if failure[1].kind != "passing"]
        return lasting + self._try([call for call, _ in passing])

    def _in_groups(self, failures: list[tuple[Call, Problem]]) -> list[tuple[Call, Problem]]:
        """Send the failed calls that hold several groups again, one group at a time."""
        large = [(call, problem) for call, problem in failures if len(by_group(call)) > 1]
        if large:
            log.warning("%s %s on a batch. It is called on each group.", self._caller.name, large[0][1].text)
            self._caller.splits_at_once |= any(problem.kind == "slow" for _, problem in large)
        small = [(call, problem) for call, problem in failures if len(by_group(call)) == 1]
        return small + self._try([group for call, _ in large for group in by_group(call)])

    def _culprits(self, call: Call) -> list[tuple[Call, Problem]]:
        """Return the rollouts on which the function fails alone, if it costs nothing to find out."""
        if len(call) == 1 or self._request.is_paid or self._caller.limits.ranks:
            return []
        return self._try([[output] for output in call], keeps=False)

    def _without_culprits(self, call: Call, problem: Problem) -> list[tuple[Call, Problem]]:
        """Give up on the rollouts that fail alone, and send the rest of the call again, together."""
        errors = {alone[0].rollout_id: RewardValue(None, each.text) for alone, each in self._culprits(call)}
        if len(errors) in (0, len(call)):
            return [(call, problem)]
        self._values |= errors
        return self._try([[output for output in call if output.rollout_id not in errors]])

    def complete(self, calls: list[Call]) -> dict[str, RewardValue]:
        """Make the calls, and return each rollout's value by its id."""
        failures, pauses = self._try(calls), _pauses(self._caller.limits.retry_seconds)

        def may_pass() -> bool:
            return any(problem.kind == "passing" for _, problem in failures)

        if may_pass() and (pause := next(pauses, None)):
            failures = self._again(failures, pause)
        failures = self._in_groups(failures)
        if not self._stops:
            failures = [left for failure in failures for left in self._without_culprits(*failure)]
        for passes, pause in enumerate(pauses):
            # Where other calls work, the fault is probably the rollout's, and a skipping run does not wait.
            if not may_pass() or (not self._stops and self._values and passes >= PASSES_WHILE_OTHERS_SUCCEED):
                break
            failures = self._again(failures, pause)
        for call, problem in failures:
            if self._stops:
                call, problem = next(iter(self._culprits(call)), (call, problem))
                raise self._stop(call, problem.text)
            self._values |= dict.fromkeys((each.rollout_id for each in call), RewardValue(None, problem.text))
        return self._values
