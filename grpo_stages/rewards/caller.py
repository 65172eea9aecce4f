"""What makes the calls of a user's function or a language model. `retries.py` decides which to repeat."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from typing import Any, NamedTuple

from ..config import CallLimits
from .outputs import RewardInput, RewardValue, TrainerState
from .problems import Problem
from .worker import Worker, WorkerError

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

    def calls_at_once(self, request: Request) -> int:
        """Return how many of its calls fail together if what answers them hangs."""
        return 1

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

    def close(self) -> None:
        """Stop the worker process. A later call starts a new one."""
        self._worker.stop()
