"""Scoring rollouts with the answer checker and the user's functions, which run in worker processes."""

from collections.abc import Sequence

from ..config import Function
from .functions.user_function import RewardValue, TrainerState, UserFunction
from .math.checker import AnswerChecker
from .outputs import RewardInput
from .rules import exact_match
from .verifier import Verifier


def as_value(flag: bool | None, error: str | None = None) -> RewardValue:
    """Convert a verdict to a reward: 1.0 for True, 0.0 for False, and no number for None."""
    return RewardValue(None if flag is None else float(flag), error)


class Scorer:
    """Owns the answer checker and the user's functions, and keeps their workers alive between steps."""

    def __init__(self) -> None:
        self._checker = AnswerChecker()
        self._functions: dict[str, tuple[str, UserFunction]] = {}

    def function(self, settings: Function, source: str) -> UserFunction:
        """Return the user's function with these settings. `source` is its `source_id`.

        The function is loaded again if its file has changed, so that the recorded hash is that of the code
        that ran.
        """
        key = settings.model_dump_json()
        if key in self._functions and self._functions[key][0] != source:
            self._functions.pop(key)[1].close()
        return self._functions.setdefault(key, (source, UserFunction(settings)))[1]

    def call(
        self, settings: Function, source: str, outputs: Sequence[RewardInput], progress: TrainerState
    ) -> list[RewardValue]:
        """Call a user's function on a batch, and return a value for each rollout."""
        return self.function(settings, source)(outputs, progress)

    def math_answer(self, outputs: Sequence[RewardInput]) -> list[RewardValue]:
        """Give each rollout 1 if its final answer equals the gold answer, and otherwise 0.

        A rollout gets no number if its gold answer cannot be read.
        """
        return [as_value(*self._checker.check(o.answer, o.text, o.finished, o.opens_think)) for o in outputs]

    def labels(
        self, verifier: Verifier, outputs: Sequence[RewardInput], progress: TrainerState
    ) -> list[RewardValue]:
        """Return the verifier's label for each rollout: a judge's grade, or 1 or 0 from an answer check."""
        if verifier.judge is not None and verifier.judge_source is not None:
            return self.call(verifier.judge, verifier.judge_source, outputs, progress)
        if verifier.kind == "exact_match":
            return [as_value(exact_match(output, verifier.ignore_case)) for output in outputs]
        return self.math_answer(outputs)

    def close(self) -> None:
        """Stop every worker process. A later call starts the one that it needs."""
        self._checker.close()
        while self._functions:
            self._functions.popitem()[1][1].close()
