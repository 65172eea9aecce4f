"""Finding the answers that a text marks as such: boxes, `####` lines, and phrases like "the answer is"."""

import re
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from .forms import MATH, bare, is_same, is_words, parts_of
from .languages.english import MARK_HINTS
from .languages.merged import HAN, WORDS
from .numbers import GOES_ON, NUMBER, SECOND_PART, as_plain_text, plain_number

MAX_ANSWER_CHARACTERS = 1000
NEAR = 80  # How many characters around an answer are searched. The bound keeps the time linear.

BOX = re.compile(r"\\(?:boxed|fbox|framebox)\s*(?:(\{)|(?<= )([^\s$]+))")
BRACE = re.compile(r"\\.|[{}]")
OPERATOR = re.compile(rf" ?(?:[-+*/^÷]|\\times|\\cdot|\\div|x |{WORDS.operator}) ?")
SENTENCE_END = re.compile(r"\n|\.(?:\s|$)|!\s|$")
ASIDE = re.compile(rf"(?:{WORDS.aside}|\([^()]*)$")
# What a box holds when it is a blank to be filled in.
_BLANK = re.compile(
    r"(?:\\(?:[hv]?phantom|hspace|underline)\{[^{}]*\}|\\(?:square|Box|[cl]?dots|_)|[ ?_□{}\\])*"
)
_LETTER_BEFORE = re.compile(r"(?<![\w)])(\([A-J]\))[}$\\ ]*$")
_HASHES = re.compile(r"####(?<!#####)(?!#)\s*")
_PHRASE = re.compile(rf"{WORDS.mark}\s*(?:(?<=\n)- )?")
_LABEL, _FINAL, _CONCLUSION = re.compile(WORDS.label), re.compile(WORDS.final), re.compile(WORDS.conclusion)
_PROSE = re.compile(rf"(?!{WORDS.option}|{WORDS.before_number}\d)(?:[^\W\d_]{{2}}|{HAN}|\d+[.)] +[^\W\d_])")
_RESULT = re.compile(r"[-+*/x^()\s\d.,$]*+(?:\\(?:times|div|cdot)[-+*/x^()\s\d.,$]*+)*+(?:=|(?<=\d, )or)\s*")
_RATHER = re.compile(WORDS.rather)
_LETTER = re.compile(
    rf"{WORDS.option}?(?:\(?[A-J]\).*?(?=, |{WORDS.reason}|$)"
    rf"|[A-J](?=,(?! ?(?:{WORDS.conjunction} ?)?[A-J](?![A-Za-z]))|{WORDS.reason}| ?\(|$))"
)
_BETWEEN_PARTS = re.compile(
    rf"[\s$\\)]*(?:[^\W\d_]+ ?)?(?:[,;]|{WORDS.conjunction}|\\text\{{ ?(?:and|or) ?\}})"
    r"(?P<words>[^.\d]{0,30})"
    r"|[\s$\\()\[\]]*|[\s$.]*(?P<label>\((?:[b-e2-5]|i[iv]+)\))[^\n]{0,80}"
)
_ASIDE_AFTER = re.compile(rf"{WORDS.counter}?{WORDS.aside_after}")
_NAME_BEFORE = re.compile(r"(?<![\w\\])([A-Za-z] ?= ?)$")


class Answer(NamedTuple):
    """An answer, and where it stands in its text."""

    text: str | None  # None where a mark gives no single answer.
    start: int
    end: int


def boxes(text: str) -> Iterator[Answer]:
    """Yield what each box holds. One that is empty only echoes the instructions or the question."""
    position = 0
    while (box := BOX.search(text, position)) is not None:
        position, content = box.end(), box[2]
        if box[1]:
            depth = 1
            for brace in BRACE.finditer(text, box.end()):
                depth += {"{": 1, "}": -1}.get(brace[0], 0)
                if depth == 0:
                    position, content = brace.end(), text[box.end() : brace.start()]
                    break
            else:
                yield Answer(None, box.start(), len(text))
                return
        if not _BLANK.fullmatch(as_plain_text(inner := bare(content))):
            letter = _LETTER_BEFORE.search(text, max(0, box.start() - 12), box.start())
            yield Answer(f"{letter[1]} {inner}" if letter else inner, box.start(), position)


def joined(text: str, answers: list[Answer]) -> list[Answer]:
    """Join the different answers that stand side by side, such as two roots with a box for each."""

    def named(answer: Answer) -> str:
        name = _NAME_BEFORE.search(text, max(0, answer.start - 4), answer.start)
        return f"{name[1] if name else ''}{answer.text}"

    result = answers[:1]
    for earlier, answer in pairwise(answers):
        between, last = text[earlier.end : answer.start], result[-1]
        is_short = last.text and answer.text and len(last.text) < MAX_ANSWER_CHARACTERS
        if is_short and not is_same(answer.text, earlier.text) and (gap := _BETWEEN_PARTS.fullmatch(between)):
            # Parts that have a label or a description, such as "and the maximum is", have an order.
            is_ordered = ";" in between or gap["label"] or len(re.findall(r"\w\w+", gap["words"] or "")) > 1
            first = named(last) if last is earlier else last.text
            result[-1] = Answer(
                f"{first}{';' if is_ordered else ','} {named(answer)}", last.start, answer.end
            )
        else:
            result.append(answer)
    return result


def _result_after(sentence: str, end: int) -> re.Match[str] | None:
    """Match what leads from a number to the one that replaces it, such as the rest of a calculation."""
    found = _RESULT.match(sentence, end)
    return found if found and ("=" in found[0] or OPERATOR.match(found[0])) else _RATHER.match(sentence, end)


def stated(text: str, start: int, parts: int = 1) -> Answer | None:
    """Return the answer in the sentence from `start`: all of it if it is maths, else its first number.

    If that number begins a calculation, as in "2 + 3 = 5 apples", the answer is the result. `parts` is how
    many the reference answer has.
    """
    rest = text[start : start + MAX_ANSWER_CHARACTERS]
    sentence = SENTENCE_END.split(rest, 1)[0]
    whole = bare(sentence)
    if parts > 1 and not BOX.search(sentence) and len(parts_of(whole).texts) == parts:
        return Answer(whole, start, start + len(sentence))
    if math := MATH.match(rest):
        return None if BOX.search(math[0]) else Answer(bare(math[0]), start, start + math.end())
    if BOX.search(sentence) or not whole:
        return None
    if not is_words(whole):
        result = sentence.rpartition("=")[2]
        return Answer(bare(result) if plain_number(result) else whole, start, start + len(sentence))
    if letter := _LETTER.match(whole):
        return Answer(letter[0], start, start + letter.end())
    number = NUMBER.search(sentence)
    while number and (step := _result_after(sentence, number.end())):
        number = NUMBER.match(sentence, step.end())
    if number and _ASIDE_AFTER.match(sentence, number.end()):  # In Japanese the result comes last.
        number = [number, *NUMBER.finditer(sentence.partition("(")[0], number.end())][-1]
    if number is None:
        return None
    if second := SECOND_PART.match(sentence, number.end()):
        return Answer(sentence[number.start() : second.end()], start + number.start(), start + second.end())
    is_part = OPERATOR.match(sentence, number.end()) or GOES_ON.match(sentence, number.end())
    is_part = is_part or re.search(r"\\(?:sqrt|pm)\W*$", sentence[: number.start()])
    return Answer(None if is_part else number[0], start + number.start(), start + number.end())


def is_final(text: str, start: int, end: int | None = None) -> bool:
    """Whether the word "final" stands between two places, or else just before one."""
    return _FINAL.search(text, *((max(0, start - 25), start) if end is None else (start, end))) is not None


def _opens_working(text: str, phrase: re.Match[str]) -> bool:
    """Whether the phrase is a label such as "Answer:" with reasoning after it, as base models write it."""
    if not _LABEL.match(phrase[0]) or is_final(text, phrase.start()):
        return False
    if _PROSE.match(text, phrase.end()):
        return True
    rest = text[phrase.end() : phrase.end() + MAX_ANSWER_CHARACTERS]
    sentence = SENTENCE_END.split(rest, 1)[0]
    clause, later = re.split(rf"[(;]|, |{WORDS.reason}", sentence, maxsplit=1)[0], rest[len(sentence) :]
    numbers = list(NUMBER.finditer(clause))
    if len(numbers) < 2:
        later = later.partition("\n")[0]
        return bool(len(clause.split()) > 3 and NUMBER.search(later) and _CONCLUSION.search(later))
    if not is_words(clause) or "=" in clause:
        return NUMBER.search(later) is not None
    return not ASIDE.search(clause[: numbers[-1].start()])


def marked(text: str, parts: int = 1) -> list[Answer]:
    """Return the marked answers in order. `parts` is how many the reference answer has.

    A phrase often only leads up to a box. So before the last box or `####`, it counts only if the rest of its
    sentence is a plain number.
    """
    answers = joined(text, list(boxes(text))) if parts > 1 else list(boxes(text))
    for hashes in _HASHES.finditer(text):
        if not _PROSE.match(text, hashes.end()) and (answer := stated(text, hashes.end(), parts)):
            answers.append(answer)
    last_end = max((answer.end for answer in answers), default=0)
    for phrase in _phrases(text):
        answer = None if _opens_working(text, phrase) else stated(text, phrase.end(), parts)
        is_whole = answer and plain_number(SENTENCE_END.split(text[phrase.end() : answer.end + NEAR], 1)[0])
        if answer and (answer.start >= last_end or is_whole):
            answers.append(answer)
    return sorted(answers, key=lambda answer: answer.start)


def _phrases(text: str) -> list[re.Match[str]]:
    lowered = text.lower()
    return (
        []
        if text.isascii() and not any(hint in lowered for hint in MARK_HINTS)
        else list(_PHRASE.finditer(text))
    )


def short_words(text: str) -> str | None:
    """Return a text if it is at most three words with no digits, such as a name."""
    return bare(text) if len(text.split()) <= 3 and not re.search(r"\d", text) else None


def in_words(text: str) -> Answer | None:
    """Return the answer after the text's only mark, if it is a few words."""
    markers = [*_HASHES.finditer(text), *_phrases(text)]
    if len(markers) != 1:
        return None
    start = markers[0].end()
    sentence = SENTENCE_END.split(text[start : start + NEAR], 1)[0]
    words = short_words(sentence)
    return Answer(words, start, start + len(sentence)) if words else None
