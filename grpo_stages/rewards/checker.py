"""Whether an output's final answer is the gold: plain numbers exactly and here, the rest by math-verify."""

import re
from functools import lru_cache
from typing import NamedTuple

from grpo_flow.grpo_stages.rewards.extraction import comparable, final_answer, gold_answer, is_words
from grpo_flow.grpo_stages.rewards.numbers import plain_number, without_text_commands
from grpo_flow.grpo_stages.rewards.worker import Worker, WorkerError

CHECK_SECONDS = 5.0
CHECK_MEMORY_MB = 1024
_SYMBOLIC = "grpo_flow.grpo_stages.rewards.symbolic"
_TOWER = re.compile(r"\^[{(\s]*\d+\s*\^[{(\s]*\d+\s*\^")


class Verdict(NamedTuple):
    correct: bool | None  # None where the gold cannot be read.
    error: str | None = None  # A check that failed counts as wrong, or hanging it would dodge a penalty.


class AnswerChecker:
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
        expected = gold_answer(gold)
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
        # Against one number, math-verify would accept an equation or a list by a part of it.
        if expected_number and re.search(r"(?<!\\)[,;]|\b(?:or|and|not)\b|\\pm|\\neq?\b|[<>]", answer):
            return Verdict(False)
        return self._symbolic(expected, answer)

    def close(self) -> None:
        self._worker.stop()
