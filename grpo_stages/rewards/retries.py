"""Getting a value for every rollout from a `Caller`, whose calls can fail.

A call that fails is made again after a pause, and what has succeeded is never asked again. A batch that
keeps failing is split into its groups, and no further, because a value may depend on the rest of its group.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing

from ...storage import UserError
from ..core.cancelling import sleep
from ..core.log import log
from .caller import Call, Caller, Reply, Request
from .outputs import RewardInput, RewardValue, by_group
from .problems import Problem

FIRST_PAUSE_SECONDS = 0.5
PASSES_WHILE_OTHERS_SUCCEED = 3
# These failures cost time or money. A judge's call is made at most this often if it fails so.
COSTLY_ATTEMPTS = {"slow": 2, "unusable": 3}
MAX_COSTLY_IN_A_ROW = 3  # For each call that is under way at once. Then the rest of the batch is not tried.
Failures = list[tuple[Call, Problem]]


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
        self._streak: list[Problem] = []  # The costly failures since the last success.
        self._patience = MAX_COSTLY_IN_A_ROW * caller.calls_at_once(request)
        self._costly: Counter[tuple[str, int]] = Counter()  # By a call's first rollout and its size.

    def _stop(self, call: Call, text: str) -> UserError:
        where = f"rollout {call[0].rollout_id}: {call[0].text[:200]!r}"
        where = where if len(call) == 1 else f"the {len(call)} rollouts from {call[0].rollout_id} on"
        limits = ", or raise its `timeout_seconds` or `memory_mb`," if "more than" in text else ""
        return UserError(
            f"{self._caller.name} {text} on {where}.\n"
            f"Fix it{limits} and run the same command again: no rollout is lost. "
            "With `on_error: skip`, a rollout on which it fails is left unscored."
        )

    def _try(self, calls: list[Call], *, keeps: bool = True) -> Failures:
        """Make each call once, and return those that failed. Without `keeps`, the values are thrown away."""
        failed, untried = {}, dict.fromkeys(range(len(calls)))
        with closing(self._caller.attempt(calls, self._request)) as replies:
            while untried and len(self._streak) < self._patience:
                index, reply = next(replies)
                del untried[index]
                if keeps:
                    self._take(calls[index], reply)
                if not isinstance(reply.values, Problem):
                    self._streak = []
                    continue
                if reply.values.kind == "refused":
                    raise UserError(f"{self._caller.name} {reply.values.text}")
                failed[index] = reply.values
                if reply.values.kind in COSTLY_ATTEMPTS:
                    self._streak.append(reply.values)
                    self._costly[calls[index][0].rollout_id, len(calls[index])] += 1
            if not untried:
                next(replies, None)  # This lets the worker finish its call, so that it need not be killed.
        for index in untried:
            failed[index] = self._streak[-1]
        return [(calls[index], failed[index]) for index in sorted(failed)]

    def _may_pass(self, call: Call, problem: Problem) -> bool:
        """Say whether a failed call is worth making again as it is."""
        if len(self._streak) >= self._patience:
            return False
        if problem.kind in COSTLY_ATTEMPTS and self._request.is_paid and len(by_group(call)) == 1:
            return self._costly[call[0].rollout_id, len(call)] < COSTLY_ATTEMPTS[problem.kind]
        return problem.kind == "passing"

    def _take(self, call: Call, reply: Reply) -> None:
        self._request.keep(call, reply)
        if not isinstance(reply.values, Problem):
            for output, value in zip(call, reply.values, strict=True):
                if value.error and value.has_failed and self._stops:
                    raise self._stop([output], value.error)
                self._values[output.rollout_id] = value

    def _again(self, failures: Failures, pause: float) -> Failures:
        """Wait, and repeat the calls whose failure may pass."""
        passing = [failure for failure in failures if self._may_pass(*failure)]
        pause = max(
            pause, *(min(each.wait_seconds, self._caller.limits.retry_seconds) for _, each in passing)
        )
        log.info("%s %s. Trying again in %g s.", self._caller.name, passing[0][1].text, pause)
        sleep(pause)
        lasting = [failure for failure in failures if not self._may_pass(*failure)]
        return lasting + self._try([call for call, _ in passing])

    def _in_groups(self, failures: Failures) -> Failures:
        """Send the failed calls that hold several groups again, one group at a time."""
        large = [(call, problem) for call, problem in failures if len(by_group(call)) > 1]
        if large:
            log.warning(
                "%s %s on a batch. Trying again, one group at a time.", self._caller.name, large[0][1].text
            )
            self._caller.splits_at_once |= any(problem.kind == "slow" for _, problem in large)
        small = [(call, problem) for call, problem in failures if len(by_group(call)) == 1]
        return small + self._try([group for call, _ in large for group in by_group(call)])

    def _culprits(self, call: Call) -> Failures:
        """Return the rollouts on which the function fails alone, if it costs nothing to find out."""
        if len(call) == 1 or self._request.is_paid or self._caller.limits.ranks:
            return []
        return self._try([[output] for output in call], keeps=False)

    def _without_culprits(self, call: Call, problem: Problem) -> Failures:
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
            return any(self._may_pass(*failure) for failure in failures)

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


def values_from(caller: Caller, outputs: Sequence[RewardInput], request: Request) -> list[RewardValue]:
    """Return a value for each rollout.

    With `on_error: stop`, a failure that outlasts the retries raises a `UserError`. Otherwise it is returned
    in the values of that call's rollouts.
    """
    values = _Batch(caller, request).complete(caller.first_calls(outputs, request)) if outputs else {}
    return [values[output.rollout_id] for output in outputs]
