"""The forms that an answer can have besides a number: words, a choice, a time of day, and several parts."""

import re
from typing import NamedTuple

from .languages.merged import HAN, WORDS
from .numbers import as_plain_text, plain_number, without_text_commands

MATH = re.compile(
    r"\$\$(.{1,500}?)\$\$|\$(?! )([^$\n]{1,500})(?<! )\$(?!\d)|\\\((.{1,500}?)\\\)|\\\[(.{1,500}?)\\\]", re.S
)
_WORD = re.compile(
    rf"(?<![\\A-Za-z])(?!(?:sqrt|sin|cos|tan|log|exp|inf)\b)(?:[^\W\d_]{{3,}}|or\b|is\b)|{HAN}"
)
_LATEX_NAME = re.compile(r"\\(?:begin|end|operatorname)\{\w+\*?\}")
_ENDING = re.compile(rf"{WORDS.sentence_ending}$")
_CHOICE = re.compile(
    rf"{WORDS.option}?(?:\( ?([a-j]) ?\)|([A-J])|(?:\( ?([A-J]) ?\)|([A-J])(?:\)|[.:] ))[.:]? ?(.*))",
    re.DOTALL,
)
_OTHER_CHOICE = re.compile(r"(?<![\w\\])(?:\([A-J]\)|[A-J]\))|^(?:,|or\b|and\b)")
_TIME = re.compile(r"(\d\d?)(?::([0-5]\d)(?::([0-5]\d))?)?(?: ([ap])m)?")
_SEPARATOR = re.compile(
    rf"\\.|[([{{]|[)\]}}]|\d{{1,3}}(?:,\d{{3}})+(?!\d)|(?P<gap>(?:[,;] ?)?{WORDS.conjunction}|[,;])"
)
_NAMED = re.compile(r"([A-Za-z](?:_\{?\w+\}?)?) ?=(?!.*=)")
_CASES = re.compile(r"\\(?:begin|end)\{cases\}|&")
_EITHER = re.compile(WORDS.either)


def bare(text: str) -> str:
    """Remove the punctuation, the marks of maths and the polite ending around an answer."""
    text = text.strip().rstrip(".").strip("* ")
    text = text if text.isascii() else _ENDING.sub("", text).rstrip()
    while (math := MATH.fullmatch(text)) is not None:
        text = math[math.lastindex or 0].strip()
    return text


def is_words(text: str) -> bool:
    """Whether a text has words in it, apart from LaTeX commands and function names such as `sqrt`."""
    return _WORD.search(_LATEX_NAME.sub("", text)) is not None


def comparable(text: str) -> str:
    """Remove white space and LaTeX text commands, so that two answers can be compared as strings."""
    return "".join(without_text_commands(text).split())


class Choice(NamedTuple):
    """One of a question's choices, such as `(B) 16`. The value is empty if only the letter was given."""

    letter: str
    value: str


def choice_in(text: str) -> Choice | None:
    """Return the one choice that an answer consists of, or None."""
    found = _CHOICE.fullmatch(as_plain_text(text))
    if found is None or _OTHER_CHOICE.search(found[5] or ""):
        return None
    return Choice(next(filter(None, found.groups())).upper(), bare(found[5] or ""))


def is_same(first: str | None, second: str | None) -> bool:
    """Whether two answers are plainly the same: equal numbers, one choice, or the same spelling."""
    if first is None or second is None:
        return False
    a, b = plain_number(first), plain_number(second)
    if a and b:
        return a.matches(b)
    one, other = choice_in(first), choice_in(second)
    if one and other:
        return one.letter == other.letter
    if (choice := one or other) and choice.value:
        return is_same(choice.value, second if one else first)
    return comparable(first) == comparable(second)


class Time(NamedTuple):
    """A time of day, as it was written. `half` is "a" or "p" if it was given."""

    hour: int
    minute: int
    second: int
    half: str | None

    def matches(self, other: "Time") -> bool:
        """Whether two times are equal. One that does not say which half of the day may be in either."""
        first, second = (t.hour % 12 + 12 * (t.half == "p") if t.half else t.hour for t in (self, other))
        is_open = bool(self.half) != bool(other.half) and self.hour == other.hour
        return (first == second or is_open) and self[1:3] == other[1:3]


def time_in(text: str) -> Time | None:
    """Return the time that an answer consists of, or None. A whole number counts as an hour."""
    found = _TIME.fullmatch(as_plain_text(text).replace(" : ", ":"))
    if found is None or int(found[1]) > 24:
        return None
    return Time(int(found[1]), int(found[2] or 0), int(found[3] or 0), found[4])


class Parts(NamedTuple):
    """The parts of an answer, such as the roots of an equation or the values for several blanks."""

    texts: list[str]
    names: list[str | None]  # The variable that each part gives a value to.
    is_ordered: bool
    is_either: bool = False  # They are joined by "or".


def parts_of(text: str) -> Parts:
    """Split an answer at the commas, semicolons and conjunctions outside brackets."""
    plain = as_plain_text(re.sub(r"(?<!\\)\$", "", text))
    if "{cases}" in plain:
        plain = _CASES.sub("", plain).replace("\\\\", ",")
    depth, start, texts, is_ordered = 0, 0, [], False
    for token in _SEPARATOR.finditer(plain):
        last = token[0][-1]
        depth += 0 if token["gap"] else (last in "([{") - (last in ")]}")
        if token["gap"] and depth == 0:
            texts.append(plain[start : token.start()])
            start, is_ordered = token.end(), is_ordered or ";" in token[0]
    texts = [bare(each) for each in (*texts, plain[start:]) if each.strip()]
    if len(texts) == 1 and plain.count(r"\pm") == 1:
        texts = [re.sub(r"(^|= ?)\+", r"\1", re.sub(r"\\pm ?", sign, texts[0])) for sign in "+-"]
    if len(texts) < 2 or any(is_words(each) and not plain_number(each) for each in texts):
        return Parts([text], [None], False)
    names = [re.sub("[{}]", "", found[1]) if (found := _NAMED.match(each)) else None for each in texts]
    if all(names):  # The roots x_1 and x_2 have no order.
        is_ordered = len({re.sub(r"^x_\d", "x", name or "") for name in names}) > 1
    return Parts(texts, names, is_ordered, _EITHER.search(plain) is not None)
