"""Where the answers of functions and judges are kept, so that none is asked for twice."""

from collections.abc import Sequence
from typing import Protocol

from ....storage import Address, UserError
from ....storage.unfinished import UnfinishedWork
from ....storage.verdicts import Verdict, VerdictStore
from ..caller import Reply
from ..outputs import RewardInput, RewardValue
from ..problems import Problem


class Answers(Protocol):
    """Stored answers, by the key of their question."""

    def find(self, keys: Sequence[str], outputs: Sequence[RewardInput]) -> dict[str, RewardValue]:
        """Return the answers that are known, for these questions about these rollouts."""

    def keep(self, keys: Sequence[str], outputs: Sequence[RewardInput], reply: Reply) -> None:
        """Store one call's reply."""


class FreeAnswers:
    """A reward function's values. They are kept only until their stage commits, so a rerun calls it again."""

    def __init__(self, work: UnfinishedWork) -> None:
        self._work = work

    def find(self, keys: Sequence[str], outputs: Sequence[RewardInput]) -> dict[str, RewardValue]:
        """Return the values that an earlier attempt at this stage got."""
        found = ((key, self._work.find(key)) for key in keys)
        return {
            key: RewardValue(value[0], None, value[2] and tuple(value[2]), *value[3:])
            for key, value in found
            if value
        }

    def keep(self, keys: Sequence[str], outputs: Sequence[RewardInput], reply: Reply) -> None:
        """Store a call's values, if it has no error and gave any number."""
        values = [] if isinstance(reply.values, Problem) else reply.values
        if any(value.number is not None for value in values) and not any(value.error for value in values):
            self._work.add(dict(zip(keys, values, strict=True)))


class PaidAnswers:
    """A judge's verdicts. They are kept for good, and the run's forks and reruns find them too."""

    def __init__(self, store: VerdictStore, address: Address, limit: int | None, is_human: bool) -> None:
        self._store, self._address, self._limit, self._is_human = store, address, limit, is_human

    def find(self, keys: Sequence[str], outputs: Sequence[RewardInput]) -> dict[str, RewardValue]:
        """Return the verdicts that were bought before.

        An answer of None holds only for the rollout that got it. If a program gave no number for the whole
        batch, it was probably down, and is asked again.
        """
        found = {key: verdict for key in keys if (verdict := self._store.find(key))}
        trusts_none = self._is_human or any(verdict.number is not None for verdict in found.values())
        rollout_ids = {output.rollout_id for output in outputs}
        return {
            key: RewardValue(verdict.number, verdict.error)
            for key, verdict in found.items()
            if verdict.number is not None
            or (trusts_none and verdict.rollout_id in rollout_ids and (verdict.is_counted or self._is_human))
        }

    def keep(self, keys: Sequence[str], outputs: Sequence[RewardInput], reply: Reply) -> None:
        """Store a call's verdicts. Of an unusable reply, only the tokens that it cost are stored."""
        values = reply.values
        if isinstance(values, Problem):
            values = [RewardValue(None, values.text)] if reply.input_tokens or reply.output_tokens else []
        verdicts = [
            Verdict(key, str(self._address), output.rollout_id, value.number, value.error)._replace(
                is_counted=not value.has_failed
            )
            for key, output, value in zip(keys, outputs, values, strict=False)
        ]
        if verdicts:
            tokens = {"input_tokens": reply.input_tokens, "output_tokens": reply.output_tokens}
            verdicts[0] = verdicts[0]._replace(reason=reply.reason, **tokens)  # type: ignore[arg-type]
            self._store.add(verdicts)

    def require_room(self, count: int) -> None:
        """Raise a `UserError` if `count` more questions would pass the run's limit."""
        if self._limit is not None and count and self._store.calls + count > self._limit:
            raise UserError(
                f"{self._address} must ask the judge about {count} more rollouts, and the run has used "
                f"{self._store.calls} of its labels.limit of {self._limit}. Nothing is lost: "
                "raise labels.limit, and run the same command again."
            )
