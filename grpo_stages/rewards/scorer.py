"""The rule rewards of a run, with the worker processes that they keep."""

from collections.abc import Sequence

from grpo_flow.grpo_stages.config import Function
from grpo_flow.grpo_stages.rewards.checker import AnswerChecker
from grpo_flow.grpo_stages.rewards.functions import Progress, UserFunction, Value
from grpo_flow.grpo_stages.rewards.outputs import Output
from grpo_flow.grpo_stages.rewards.rules import exact_match
from grpo_flow.grpo_stages.rewards.verifier import Verifier


def as_value(flag: bool | None, error: str | None = None) -> Value:
    return Value(None if flag is None else float(flag), error)


class Scorer:
    def __init__(self) -> None:
        self._checker = AnswerChecker()
        self._functions: dict[str, tuple[str, UserFunction]] = {}

    def function(self, settings: Function, source: str) -> UserFunction:
        """Loaded again once its file has changed, so that the recorded hash is that of the code that ran."""
        key = settings.model_dump_json()
        if key in self._functions and self._functions[key][0] != source:
            self._functions.pop(key)[1].close()
        return self._functions.setdefault(key, (source, UserFunction(settings)))[1]

    def call(
        self, settings: Function, source: str, outputs: Sequence[Output], progress: Progress
    ) -> list[Value]:
        return self.function(settings, source)(outputs, progress)

    def math_answer(self, outputs: Sequence[Output]) -> list[Value]:
        return [as_value(*self._checker.check(o.gold, o.text, o.finished, o.opens_think)) for o in outputs]

    def labels(self, verifier: Verifier, outputs: Sequence[Output], progress: Progress) -> list[Value]:
        if verifier.judge is not None and verifier.judge_source is not None:
            return self.call(verifier.judge, verifier.judge_source, outputs, progress)
        if verifier.kind == "exact_match":
            return [as_value(exact_match(output, verifier.ignore_case)) for output in outputs]
        return self.math_answer(outputs)

    def close(self) -> None:
        self._checker.close()
        while self._functions:
            self._functions.popitem()[1][1].close()
