"""Checking whether a rollout's final answer equals the gold answer.

Plain numbers are compared exactly, in this process. Other maths goes to math-verify, in a worker process.
"""

import re
from functools import lru_cache
from typing import NamedTuple

from ..worker import Worker, WorkerError
from .extraction import comparable, final_answer, is_words, reference_answer
from .numbers import plain_number, without_text_commands

CHECK_SECONDS = 5.0
CHECK_MEMORY_MB = 1024
_SYMBOLIC = "grpo_flow.grpo_stages.rewards.math.symbolic"
_SEVERAL = re.compile(r"(?<!\\)[,;]|\b(?:or|and|not)\b|\\(?:pm|mp|neq?|lor|vee|[lg]eq?)\b|[<>]")
_TOWER = re.compile(r"\^[{(\s]*\d+\s*\^[{(\s]*\d+\s*\^")


def _variables(text: str) -> set[str]:
    """Return the runs of letters just after a digit, as in `2ab`. A plain number with units has none."""
    return set() if plain_number(text) else set(re.findall(r"(?<=\d)[a-z]{2,}(?![a-z(])", text))


class Verdict(NamedTuple):
    """The result of checking one answer.

    A check that failed counts as wrong. Otherwise a policy could avoid a penalty by making the check hang.
    """

    correct: bool | None  # None if the gold answer cannot be read.
    error: str | None = None  # Why the check failed, if it did.


class AnswerChecker:
    """Checks maths answers. It starts its math-verify worker when first needed, and caches its verdicts."""

    def __init__(self) -> None:
        self._worker = Worker(CHECK_MEMORY_MB, (f"{_SYMBOLIC}:equivalent", "1", "1"))
        self._symbolic = lru_cache(maxsize=4096)(self._ask_worker)

    def _ask_worker(self, gold: str, answer: str) -> Verdict:
        self._worker.start()
        try:
            return Verdict(self._worker.call(f"{_SYMBOLIC}:equivalent", gold, answer, seconds=CHECK_SECONDS))
        except WorkerError as error:
            return Verdict(False, str(error))

    def check(
        self, gold: str | None, completion: str, finished: bool = True, opens_think: bool = False
    ) -> Verdict:
        """Compare a completion's final answer with the gold answer `gold`.

        `finished` is False if the token limit cut the completion off. `opens_think` says that the prompt
        ended inside a `<think>`.
        """
        expected = reference_answer(gold)
        if expected is None:
            return Verdict(None)
        answer = final_answer(completion, finished, opens_think)
        if answer is None:
            return Verdict(False)
        if comparable(expected) == comparable(answer) and not re.search(r"\d\s+\d", expected + "|" + answer):
            return Verdict(True)
        expected_number, number = plain_number(expected), plain_number(answer)
        if expected_number and number:
            return Verdict(expected_number.matches(number))
        if _TOWER.search(answer):
            return Verdict(False)
        # As maths, a word is a product of its letters, and equals its anagrams.
        if not re.search(r"\d", expected) and is_words(without_text_commands(expected)):
            return Verdict(comparable(expected).casefold() == comparable(answer).casefold())
        # If the reference is one number, math-verify would accept an equation or a list that contains it.
        sides = [side for side in map(plain_number, answer.split("=")) if side]
        if expected_number and (_SEVERAL.search(answer) or not all(map(expected_number.matches, sides))):
            return Verdict(False)
        if _variables(expected) != _variables(answer) and (expected_number or number):
            return Verdict(False)  # math-verify would take the `ab` of `2ab` for a unit.
        return self._symbolic(expected, answer)

    def close(self) -> None:
        """Stop the worker process. A later check starts a new one if it needs to."""
        self._worker.stop()
