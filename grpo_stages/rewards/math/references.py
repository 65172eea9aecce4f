"""Reading a reference answer, which may be bare, a worked solution, or a list of accepted answers."""

import json
import re
from contextlib import suppress

from .extraction import Wanted, final_answer
from .forms import bare, choice_in, is_words, parts_of
from .marks import BOX, BRACE, MAX_ANSWER_CHARACTERS, boxes, joined
from .numbers import NUMBER, SECOND_PART, plain_number, unit_at
from .spelling import normalise

_TEXT_GROUP = re.compile(r"\\[a-z]+\{[^{}]*\}")
# These are not reference answers: missing values, a spreadsheet's errors, and numbers with a trailing minus.
_NOT_GOLD = re.compile(r"n/?a|nan|none|null|#\S+|[\d.,]+-", re.I)


def accepted(gold: str) -> list[str]:
    """Return the answers that a reference answer accepts. There are several if it is a JSON list of texts."""
    if gold.startswith('["'):
        with suppress(ValueError, RecursionError):
            if all(isinstance(each, str) for each in json.loads(gold)):
                return json.loads(gold)
    return [gold]


def _is_bare(answer: str) -> bool:
    if plain_number(answer) or not is_words(_TEXT_GROUP.sub("", answer)):
        return True
    number = NUMBER.match(answer)
    is_compound = number is not None and SECOND_PART.fullmatch(answer, number.end()) is not None
    is_choice = len(answer) == 1 or (answer[0] in "(ABCDE" and choice_in(answer) is not None)
    return is_compound or is_choice or len(parts_of(answer).texts) > 1


def reference_answer(gold: str | None) -> str | None:
    """Return the final answer in `gold`, which is a bare answer or a worked solution. None if it has none."""
    if gold is None or (gold.isascii() and gold.isdigit()):
        return gold
    if "####" in gold:
        text = bare(normalise(gold.rpartition("####")[2]).strip().partition("\n")[0])
    else:
        text = normalise(gold)
    answer: str | None = bare(text)
    if found := joined(text, list(boxes(text))):
        answer = found[-1].text
    elif BOX.search(text):
        return None
    elif "####" not in gold and not _is_bare(bare(text)):
        answer = final_answer(text, finished=False)
    if not answer or _NOT_GOLD.fullmatch(answer) or len(answer) > MAX_ANSWER_CHARACTERS:
        return None
    braces = BRACE.findall(answer)
    return answer if braces.count("{") == braces.count("}") and re.search(r"[^\W_]", answer) else None


def reference_answers(gold: str | None) -> list[str]:
    """Return the final answer of each accepted answer that has one."""
    return [answer for each in accepted(gold or "") if (answer := reference_answer(each))]


def wanted_by(reference: str) -> Wanted:
    """Return the form that a reference answer has."""
    if reference.isdigit():
        return Wanted()
    number = NUMBER.search(reference) if plain_number(reference) else None
    return Wanted(len(parts_of(reference).texts), unit_at(reference, number.end()) if number else None)
