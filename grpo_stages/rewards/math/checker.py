"""Checking whether a rollout's final answer equals the reference answer.

Plain numbers are compared exactly, in this process. Other maths goes to math-verify, in a worker process.
"""

import math
import re
from functools import lru_cache
from typing import NamedTuple

from ..worker import Worker, WorkerError
from .extraction import final_answer
from .forms import Parts, choice_in, comparable, is_words, parts_of, time_in
from .languages.merged import HAN, WORDS
from .numbers import are_equal_measures, as_plain_text, measure_of, plain_number, without_text_commands
from .references import reference_answers, wanted_by

CHECK_SECONDS = 5.0
CHECK_MEMORY_MB = 1024
_SYMBOLIC = "grpo_flow.grpo_stages.rewards.math.symbolic"
_SEVERAL = re.compile(r"(?<!\\)[,;]|\b(?:or|and|not)\b|\\(?:pm|mp|neq?|lor|vee|[lg]eq?)\b|[<>]")
_TOWER = re.compile(r"\^[{(\s]*\d+\s*\^[{(\s]*\d+\s*\^")
_COUNTER = re.compile(rf"(?:\\text\{{ ?{WORDS.counter}\}}|{WORDS.counter})$")
_TUPLE = re.compile(r"(?:\([^()]*\) ?= ?)?(?:\\left)?\((.*?)(?:\\right)?\)")
_INEQUALITY = re.compile(r"[<>≤≥]|\\[lg]eq?\b")
_SURELY_A_TIME = re.compile(r":0\d|\d [ap]m\b")


def _variables(text: str) -> set[str]:
    """Return the runs of letters just after a digit, as in `2ab`. A plain number with units has none."""
    return set() if plain_number(text) else set(re.findall(r"(?<=\d)[a-z]{2,}(?![a-z(])", text))


def _is_no_maths(text: str) -> bool:
    """Whether a text is words. As maths, a word is a product of its letters, and equals its anagrams."""
    is_word = not re.search(r"\d", text) and is_words(without_text_commands(text))
    return is_word or re.search(HAN, text) is not None


def _letters(text: str) -> list[str]:
    """Return the letters of an answer that picks several choices, as in "AC" or "A, C"."""
    bare = re.sub(rf"[ ,()]|{WORDS.conjunction}(?<!or)", "", as_plain_text(text))
    return sorted(bare) if re.fullmatch("[A-F]+", bare) else []


def _by_the_clock(expected: str, answer: str) -> bool | None:
    """Compare two answers as times of day. Return None unless one is a time, since 4:20 is also a ratio."""
    wanted, given = time_in(expected), time_in(answer)
    if _SURELY_A_TIME.search(f"{expected} {answer}") and (wanted or given):
        return bool(wanted and given and wanted.matches(given))
    if not (wanted and ":" in expected):
        return None
    if given:
        return wanted.matches(given)
    number, is_ratio = plain_number(answer), math.gcd(wanted.hour, wanted.minute) == 1
    return bool(is_ratio and number and number.value * wanted.minute == wanted.hour)


class Verdict(NamedTuple):
    """The result of checking one answer.

    A check that failed counts as wrong. Otherwise a policy could avoid a penalty by making the check hang.
    """

    correct: bool | None  # None if the reference answer cannot be read.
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

    def _compare_parts(self, expected: Parts, given: Parts) -> Verdict:
        """Pair each expected part with a given one: by its variable, by its place, or else with any."""
        if expected.is_ordered and all(expected.names) and set(given.names) == set(expected.names):
            given = given._replace(texts=[given.texts[given.names.index(name)] for name in expected.names])
        left = list(given.texts)
        for part in expected.texts:
            verdicts = [self._compare(part, each) for each in (left[:1] if expected.is_ordered else left)]
            if Verdict(True) not in verdicts:
                return max(verdicts, key=lambda verdict: bool(verdict.error))
            del left[verdicts.index(Verdict(True))]
        return Verdict(True)

    def _compare(self, expected: str, answer: str) -> Verdict:
        if expected == answer or (
            comparable(expected) == comparable(answer) and not re.search(r"\d\s+\d", expected + "|" + answer)
        ):
            return Verdict(True)
        expected_number, number = plain_number(expected), plain_number(answer)
        if expected_number and number:
            return Verdict(
                are_equal_measures(expected_number, measure_of(expected), number, measure_of(answer))
            )
        if (letters := _letters(expected)) and len(letters) > 1 and _letters(answer):
            return Verdict(letters == _letters(answer))
        wanted, chosen = choice_in(expected), choice_in(answer)
        if wanted and chosen and (wanted.letter != chosen.letter or not (wanted.value and chosen.value)):
            return Verdict(wanted.letter == chosen.letter)
        if (wanted and wanted.value) or (chosen and chosen.value):
            return self._compare(wanted.value if wanted else expected, chosen.value if chosen else answer)
        if (is_on_time := _by_the_clock(expected, answer)) is not None:
            return Verdict(is_on_time)
        parts, given = parts_of(expected), parts_of(answer)
        if parts.is_ordered and all(parts.names) and (pair := _TUPLE.fullmatch(answer)):
            given = parts_of(pair[1])
        if len(parts.texts) == len(given.texts) > 1:
            if _INEQUALITY.search(expected) and parts.is_either != given.is_either:
                return Verdict(False)
            return self._compare_parts(parts, given)
        if len(parts.texts) > 1 and (parts.is_ordered or number or len(given.texts) > 1):
            return Verdict(False)
        return self._compare_maths(*(_COUNTER.sub("", each) or each for each in (expected, answer)))

    def _compare_maths(self, expected: str, answer: str) -> Verdict:
        if _is_no_maths(expected) or re.search(HAN, answer):
            return Verdict(comparable(expected).casefold() == comparable(answer).casefold())
        expected_number, number = plain_number(expected), plain_number(answer)
        # If the reference is one number, math-verify would accept an equation or a list that contains it.
        sides = [side for side in map(plain_number, answer.split("=")) if side]
        if expected_number and (_SEVERAL.search(answer) or not all(map(expected_number.matches, sides))):
            return Verdict(False)
        if _variables(expected) != _variables(answer) and (expected_number or number):
            return Verdict(False)  # math-verify would take the `ab` of `2ab` for a unit.
        if _TOWER.search(answer):
            return Verdict(False)
        return self._symbolic(expected, answer)

    def check(
        self, gold: str | None, completion: str, finished: bool = True, opens_think: bool = False
    ) -> Verdict:
        """Compare a completion's final answer with the reference answer `gold`.

        `finished` is False if the token limit cut the completion off. `opens_think` says that the prompt
        ended inside a `<think>`.
        """
        verdict = Verdict(None)
        for expected in reference_answers(gold):
            answer = final_answer(completion, finished, opens_think, wanted_by(expected))
            verdict = Verdict(False) if answer is None else self._compare(expected, answer)
            if verdict.correct:
                break
        return verdict

    def can_read(self, gold: str) -> bool:
        """Say whether the checker understands a reference answer, and so accepts any spelling of it."""

        def is_known(part: str) -> bool:
            if (choice := choice_in(part)) is not None:
                return not choice.value or is_known(choice.value)
            part = _COUNTER.sub("", part) or part
            is_plain = plain_number(part) or time_in(part) or _is_no_maths(part)
            return bool(is_plain) or self._symbolic(part, "0").error is None

        references = reference_answers(gold)
        return bool(references) and all(
            is_known(part) for each in references for part in parts_of(each).texts
        )

    def close(self) -> None:
        """Stop the worker process. A later check starts a new one if it needs to."""
        self._worker.stop()
