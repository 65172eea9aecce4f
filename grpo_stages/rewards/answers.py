"""Numeric answers: find an output's final one, and compare it with the gold exactly."""

import re
from fractions import Fraction

_NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d{1,200})(?:\.\d{1,200})?")
_MARKER = re.compile(r"####|\\boxed\{|answer is", re.IGNORECASE)


def _numbers(text: str) -> list[Fraction]:
    return [Fraction(match.replace(",", "")[:400]) for match in _NUMBER.findall(text)]


def final_answer(text: str, finished: bool = True) -> Fraction | None:
    """The first number after the last marker, or else the last number of an output that was not cut off."""
    *before, last = _MARKER.split(text)
    numbers = _numbers(last)
    if not numbers or not (before or finished):
        return None
    return numbers[0] if before else numbers[-1]


def is_readable(gold: str | None) -> bool:
    return gold is not None and final_answer(gold) is not None


def is_correct(gold: str, completion: str, finished: bool = True) -> bool:
    return is_readable(gold) and final_answer(completion, finished) == final_answer(gold)
