"""Telling whether a text stands by an answer, or denies it, takes it back, or offers it beside another."""

import re
from collections.abc import Iterator

from .arithmetic import worked_out
from .forms import is_same
from .languages.merged import WORDS
from .marks import NEAR, Answer, is_final
from .numbers import DENIED_AFTER, NUMBER, are_equal_measures, measure_at, plain_number

_RETRACTION, _REPLACEMENT = re.compile(WORDS.retraction), re.compile(WORDS.replacement)
_CORRECTION = re.compile(f"{WORDS.retraction}|{WORDS.replacement}|{WORDS.correction}")
_DENIED_BEFORE = re.compile(rf"(?:{WORDS.denial_before}|\\neq?|!=|≠)[ $(\\*]*$")
_ALTERNATIVE = re.compile(WORDS.alternative)
_LISTED = re.compile(
    rf"[ $*]*(?:{WORDS.counter}?(?:[;|/~-]|,? ?{WORDS.conjunction}|{WORDS.through})"
    rf"|,|{WORDS.counter}, ?$)?[ $*]*"
)
_BULLET = re.compile(r" *(?:[-*•] )?")
_EXPRESSION = (
    r"(?:\\(?:[dt]?frac|[dt]?binom|times|cdot|div)|(?<![A-Za-z])[A-Za-z](?![A-Za-z])|[-+*/^÷(){}\d. ])+"
)
_ENDS_IN_MATHS = re.compile(rf"(?:({_EXPRESSION})=)?({_EXPRESSION})$")
_SCALED = re.compile(rf"[ $]*(\\?%|{WORDS.percent}|dozen)")


def _is_restated(text: str, start: int, end: int, answer: Answer) -> bool:
    """Whether the number at this place says the same as the answer.

    It may have another unit, or end a calculation, or end an equation that the answer solves.
    """
    scale = _SCALED.match(text, answer.end)
    rival = plain_number(text[start:end])
    number = plain_number(f"{answer.text} {scale[1]}" if scale else answer.text or "")
    if not (rival and number):
        return False
    if are_equal_measures(rival, measure_at(text, end), number, measure_at(text, answer.end)):
        return True
    maths = _ENDS_IN_MATHS.search(text[max(0, start - NEAR) : end + (text[end : end + 1] == "}")])
    if maths is None or start > answer.start:
        return False
    right = worked_out(maths[2])
    return right is not None and right in (number.value, maths[1] and worked_out(maths[1], number.value))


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
        is_offered = is_listed or is_line or _ALTERNATIVE.fullmatch(between)
        if is_offered and not _is_restated(text, offset + number.start(), offset + number.end(), answer):
            yield number[0]
    if following := NUMBER.search(after):
        between = after[: following.start()]
        if (_LISTED.fullmatch(between) or _ALTERNATIVE.fullmatch(between)) and not _is_restated(
            text, answer.end + following.start(), answer.end + following.end(), answer
        ):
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
