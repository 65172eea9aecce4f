"""Extracting the one final answer from a rollout. docs/reference/answers.md states the rules."""

import re
from typing import NamedTuple

from .forms import MATH, bare, is_same, is_words, parts_of
from .hedges import after_change_of_mind, agreed
from .languages.merged import WORDS
from .marks import ASIDE, MAX_ANSWER_CHARACTERS, NEAR, OPERATOR, Answer, in_words, marked, short_words, stated
from .numbers import GOES_ON, NUMBER, unit_at
from .spelling import normalise
from .thinking import ANSWER_TAG, visible_part

_BARE_LATEX = re.compile(r"\S{0,200}\\(?:sqrt|pi)\S{0,200}(?=\s*$)")
_OPERAND = re.compile(rf"(?:[\d)]{OPERATOR.pattern}|\\(?:sqrt|pm)\W*|\}}\{{)$")
_DEFINITE = re.compile(rf"{WORDS.definite}$")
_NEW_CLAUSE = re.compile(rf"[\n=;:!?,]|\.\s|{WORDS.new_clause}")


class Wanted(NamedTuple):
    """What the reference answer says about the form of an answer."""

    parts: int = 1
    unit: str | None = None


def _result_among(text: str, numbers: list[re.Match[str]], unit: str | None) -> re.Match[str] | None:
    """Return the last number, unless it is a circumstance, as in "36 eggs after 3 days".

    There the number that has the wanted unit is returned, or else None.
    """
    clause = [last := numbers[-1]]
    for number in reversed(numbers[:-1]):
        if _NEW_CLAUSE.search(text, number.end(), clause[-1].start()):
            break
        clause.append(number)
    if len(clause) == 1:
        return last
    with_unit = [number for number in clause if unit and unit_at(text, number.end()) == unit]
    if len(with_unit) == 1 and unit_at(text, last.end()):
        return with_unit[0]
    is_aside = ASIDE.search(text, clause[1].end(), last.start())
    is_price = last[0].lstrip("\\")[0] in "$€£¥₹"
    is_given = len(clause) == 2 and _DEFINITE.search(text, max(0, clause[1].start() - 9), clause[1].start())
    return None if is_aside and not (is_price or is_given or is_same(clause[1][0], last[0])) else last


def _unmarked(text: str, wanted: Wanted) -> Answer | None:
    """Return the last number or piece of maths.

    A number in a question or in a larger expression gives an answer with no text.
    """
    offset = max(0, len(text) - 2 * MAX_ANSWER_CHARACTERS)
    numbers, maths = list(NUMBER.finditer(text, offset)), list(MATH.finditer(text, offset))
    is_bare = not is_words(text) or (wanted.parts > 1 and len(parts_of(bare(text)).texts) > 1)
    if "\n" not in text.strip() and is_bare and not offset:
        return stated(text, len(text) - len(text.lstrip()), wanted.parts)
    if maths and numbers and not NUMBER.search(maths[-1][0]) and maths[-1].start() <= numbers[-1].end() + 1:
        maths = []  # That piece of maths is only the number's unit.
    if maths and (not numbers or maths[-1].end() >= numbers[-1].end()):
        content = bare(maths[-1][0])
        return Answer(bare(content.rpartition("=")[2]), *maths[-1].span())
    if "\\" in text[-NEAR:] and (latex := _BARE_LATEX.search(text, max(0, len(text) - NEAR))):
        return Answer(bare(latex[0]), *latex.span())
    if len(numbers) > 1 and text[numbers[-2].end() : numbers[-1].start()].endswith(", not "):
        numbers.pop()
    if not numbers or (result := _result_among(text, numbers, wanted.unit)) is None:
        return None
    start, end = result.span()
    after = text[end : end + NEAR]
    is_part = _OPERAND.search(text[max(0, start - NEAR) : start]) or GOES_ON.match(after)
    is_question = re.match(r"[^.\n]*\?", after)
    return Answer(None if is_part or is_question else result[0], start, end)


def _answer(text: str, answers: list[Answer], finished: bool, wanted: Wanted) -> str | None:
    """Return the text's final answer, allowing for a late correction. `answers` are its marked answers."""
    if answers and (rest := after_change_of_mind(text[answers[-1].end :])) is not None:
        text, answers = rest, marked(rest, wanted.parts)
    if not answers and (found := in_words(text) or (_unmarked(text, wanted) if finished else None)):
        answers = [found]
    return agreed(text, answers) if answers else None


def final_answer(
    completion: str, finished: bool = True, opens_think: bool = False, wanted: Wanted | None = None
) -> str | None:
    """Return a completion's final answer, or None if it gives none, hedges, or contradicts itself.

    If the token limit cut the completion off (`finished` is False), only a marked answer counts.
    """
    text, wanted = normalise(visible_part(completion, opens_think)), wanted or Wanted()
    tags = [
        Answer(
            _answer(tag[1], marked(tag[1], wanted.parts), True, wanted) or short_words(tag[1]), *tag.span()
        )
        for tag in ANSWER_TAG.finditer(text)
    ]
    answer = _answer(text, tags or marked(text, wanted.parts), finished, wanted)
    return answer if answer and len(answer) <= MAX_ANSWER_CHARACTERS else None
