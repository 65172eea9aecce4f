"""Telling whether a text stands by an answer, or denies it, takes it back, or offers it beside another."""

import re
from collections.abc import Iterator
from fractions import Fraction
from math import prod

from .forms import is_same
from .languages.merged import WORDS
from .marks import NEAR, Answer, is_final
from .numbers import DENIED_AFTER, NUMBER, plain_number, unit_at

_RETRACTION, _REPLACEMENT = re.compile(WORDS.retraction), re.compile(WORDS.replacement)
_CORRECTION = re.compile(f"{WORDS.retraction}|{WORDS.replacement}|{WORDS.correction}")
_DENIED_BEFORE = re.compile(rf"(?:{WORDS.denial_before}|\\neq?|!=|≠)[ $(\\*]*$")
_ALTERNATIVE, _MEASURE = re.compile(WORDS.alternative), re.compile(rf"[ $}}]*(?:\\\) *)?{WORDS.measure}")
_LISTED = re.compile(
    rf"[ $*]*(?:{WORDS.counter}?(?:[;|/~-]|,? ?{WORDS.conjunction}|{WORDS.through})"
    rf"|,|{WORDS.counter}, ?$)?[ $*]*"
)
_BULLET = re.compile(r" *(?:[-*•] )?")
_TERM = r"\d{1,30}(?:\.\d{1,30})?"
_ARITHMETIC = re.compile(rf"(?<![\w.])(?:{_TERM} ?(?:[-+*]|\\times|\\cdot) *)+{_TERM}$")
_LEFT_SIDE = re.compile(r"([^=,$]*?) ?= ?-?$")


def _is_worked_out(expression: str, answer: str | None) -> bool:
    """Whether a text ends in sums and products whose value is the answer."""
    found, number = _ARITHMETIC.search(expression), plain_number(answer or "")
    if not (found and number):
        return False
    terms = re.sub(r"\\times|\\cdot", "*", found[0]).replace(" ", "").replace("-", "+-").split("+")
    return sum(prod(map(Fraction, term.split("*"))) for term in terms) == number.value


def _is_solved(lead: str, between: str) -> bool:
    """Whether one equation leads to another with a lone variable, as in "3n = 21, or n = 7"."""
    first, second = (_LEFT_SIDE.search(each.rstrip("$")) for each in (lead, between))
    return bool(first and second and re.search(r"[\d+*/^-] ?[A-Za-z]$|[\d})]$", first[1]))


def _is_converted(text: str, first_end: int, second_end: int) -> bool:
    """Whether two numbers have different units of measure, as in "240 minutes, or 4 hours"."""
    ends = first_end, second_end
    return all(_MEASURE.match(text, end) for end in ends) and len({unit_at(text, end) for end in ends}) == 2


def _rivals(text: str, answer: Answer) -> Iterator[str]:
    """Yield the nearest number on each side of an answer, if it is listed with it or offered instead."""
    offset = max(0, answer.start - NEAR)
    before, after = text[offset : answer.start], text[answer.end : answer.end + NEAR]
    for number in list(NUMBER.finditer(before))[-1:]:
        lead, between = before[: number.start()], before[number.end() :]
        ends_clause = between == ", " and re.match(r" [a-z]", after) and not lead.endswith(", ")
        is_listed = _LISTED.fullmatch(between) and not lead.rstrip().endswith("=") and not ends_clause
        is_line = between[:1] == "\n" and all(
            _BULLET.fullmatch(s) for s in (between.strip("\n"), lead.rpartition("\n")[2])
        )
        if (is_listed or is_line or _ALTERNATIVE.fullmatch(between)) and not (
            _is_worked_out(before[: number.end()], answer.text)
            or _is_solved(lead, between)
            or _is_converted(text, offset + number.end(), answer.end)
        ):
            yield number[0]
    if following := NUMBER.search(after):
        between = after[: following.start()]
        is_offered = _LISTED.fullmatch(between) or _ALTERNATIVE.fullmatch(between)
        if is_offered and not _is_converted(text, answer.end, answer.end + following.end()):
            yield following[0]


def _is_doubted(text: str, answer: Answer) -> bool:
    before = text[max(0, answer.start - NEAR) : answer.start].rpartition("\n")[2]
    if _DENIED_BEFORE.search(before) or DENIED_AFTER.match(text, answer.end):
        return True
    return not all(is_same(rival, answer.text) for rival in _rivals(text, answer))


def agreed(text: str, answers: list[Answer]) -> str | None:
    """Return the last answer, if it is not doubted and the earlier ones are the same or were corrected."""
    last = answers[-1]
    for earlier, later in zip(answers[-2::-1], answers[::-1], strict=False):
        is_first_final = is_final(text, earlier.end, later.start) and not is_final(text, earlier.start)
        if is_first_final or _CORRECTION.search(text[earlier.end : later.start]):
            break
        if not is_same(earlier.text, last.text):
            return None
    return None if _is_doubted(text, last) else last.text


def after_change_of_mind(rest: str) -> str | None:
    """Return what follows the words with which `rest` takes back the answer before it, if it does."""
    replacement = _REPLACEMENT.search(rest)
    is_replaced = replacement and NUMBER.search(rest, replacement.end())
    change = _RETRACTION.search(rest) or (replacement if is_replaced else None)
    return rest[change.end() :] if change else None
