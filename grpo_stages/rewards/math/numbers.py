"""Plain numbers as people and models write them, read exactly. Texts have been through `normalise`."""

import re
from fractions import Fraction
from typing import NamedTuple

from .languages.english import SCALES
from .languages.merged import HAN, MEASURES, WORDS

_INTEGER = r"(?:\d{1,3}(?:,\d{3}){1,300}(?!,?\d)|\d{1,3}(?:[ ]\d{3}){1,300}(?!\d)|\d{1,1000}(?!\d))"
_DECIMAL = rf"(?:{_INTEGER}(?:\.\d{{1,1000}}(?!\d))?|\.\d{{1,1000}}(?!\d))"
# A time or a ratio is matched whole, so that neither of its numbers is taken for the answer.
NUMBER = re.compile(
    rf"""(?=[-\d.\\$€£¥₹])(?<![A-Za-z\d_^])(?<![^.]\.)(?<!^\.)(?<!\^\{{)(?<!\^-)(?<!\^\{{-)
    (?: (?P<time>\d{{1,30}}(?::\d\d?(?!\d)){{1,9}}(?:\ [ap]m\b)?|\d\d?\ [ap]m\b) |
    (?P<sign>(?<![)\]}}])-)?(?:\\?[$€£¥₹]\ ?)?(?P<late_sign>(?<=[$€£¥₹])-)?
    (?: (?P<whole>\d{{1,30}}\ ?)?\\[dt]?frac\{{(?P<top>-?{_DECIMAL})\}}\{{(?P<bottom>{_DECIMAL})\}}
      | (?P<mixed>\d{{1,30}})\ +(?P<part>\d{{1,30}})/(?P<parts>\d{{1,30}})(?!\d)
      | (?P<value>{_DECIMAL})
        (?: \ ?/\ ?(?P<divisor>{_DECIMAL})
          | (?:[eE]|\ *(?:\\times|\\cdot|[x*])\ *10\^\{{?)(?P<exponent>[-+]?\d{{1,3}})(?!\d)\}}? )? )
    (?:\ (?P<scale>(?i:{"|".join(SCALES)}))\b)?
    (?P<percent>\ ?(?:\\?%|{WORDS.percent}))? )""",
    re.VERBOSE,
)
_TEXT_COMMAND = re.compile(r"\\(?:text|textbf|mathrm|mathbf|mbox|textrm)\s*\{([^{}]*)\}")
_LEAD = re.compile(rf"(?:[A-Za-z]\w{{0,20}} ?= ?)?(?:{WORDS.before_number} ?)?\+?")
# Words of two letters or more, a degree mark, or a one-letter unit that no one takes for a variable.
_UNITS = re.compile(
    rf"(?:\^\{{?\\circ\}}?[CF]?|°[CF]?|[ /]*+(?!(?:or|not)\b)(?:{HAN}|[^\W\d_]{{2,}}+)"
    r"|[ /]*+[mgslLhCFNVWJK](?![A-Za-z])|(?<=[a-z])\^?\{?[23]\}?|[ .$€£()])*+"
)
# This matches what makes a number only the start of a value: a variable, a power or a function directly after
# it, or words such as "squared" and "and a half".
GOES_ON = re.compile(
    r"(?!(?:[kmcd]?[mglL][23]?|mph|kph|ft|in|yd|mi|lbs?|oz|hrs?|mins?|sec|s|h|st|nd|rd|th)(?![A-Za-z\d]))[A-Za-z]"
    rf"|\^(?!\{{?\\circ)| ?\\(?:pi|sqrt)|{WORDS.goes_on}"
)
DENIED_AFTER = re.compile(rf"[ $*)\\]*(?:{WORDS.denial_after}|\?)")
_UNIT = re.compile(rf"[ $}}]*(?:\\[,; )] *)?(?:\\(?:text|mathrm)\{{ ?)?\(?({WORDS.counter}|[^\W\d_]+)")
_MEASURES = {re.compile(unit, re.IGNORECASE): size for unit, size in MEASURES.items()}
_MEASURE = rf"(?i:{'|'.join(MEASURES)})(?![A-Za-z])"
# What follows the first number of "5 feet 6 inches" or "7 remainder 2".
SECOND_PART = re.compile(
    rf" ?(?:(?:{WORDS.counter}|{_MEASURE})(?: and)? ?\d+ ?(?:{WORDS.counter}|{_MEASURE})"
    rf"|{WORDS.counter}?{WORDS.remainder} ?\d+)"
)


class Number(NamedTuple):
    """An exact number, and whether it was written as a percentage. The value of 35% is 35."""

    value: Fraction
    is_percent: bool

    def matches(self, other: "Number") -> bool:
        """Whether two numbers are equal. If only one is a percentage, 35% equals both 35 and 0.35."""
        if self.value == other.value or self.is_percent == other.is_percent:
            return self.value == other.value
        percent, plain = (self, other) if self.is_percent else (other, self)
        return percent.value == 100 * plain.value


def without_text_commands(text: str) -> str:
    r"""Replace each LaTeX text command, such as `\text{cm}`, with a space and its content."""
    return _TEXT_COMMAND.sub(r" \1", text)


def as_plain_text(text: str) -> str:
    """Remove LaTeX's text commands, and turn its kinds of space into single spaces."""
    return re.sub(r"(?:(?<!\\)\\[,;! ]|\\q?quad\b|[\s~])+", " ", without_text_commands(text)).strip()


def unit_at(text: str, position: int) -> str | None:
    """Return the word that follows a number which ends here, without the ending of a plural."""
    found = _UNIT.match(text, position)
    return re.sub(r"(?<=\w\w)(?:e?s|e)$", "", found[1].lower()) if found else None


def measure_at(text: str, position: int) -> tuple[str, Fraction] | None:
    """Return what the unit after a number measures, and its size, if it is one that can be converted."""
    found = _UNIT.match(text, position)
    if found is None or re.match(r"\}?(?: ?[/^]|[23]| per\b)", text[found.end() : found.end() + 5]):
        return None
    sizes = (
        (kind, Fraction(str(size))) for unit, (kind, size) in _MEASURES.items() if unit.fullmatch(found[1])
    )
    return next(sizes, None)


def are_equal_measures(
    first: Number, one: tuple[str, Fraction] | None, second: Number, other: tuple[str, Fraction] | None
) -> bool:
    """Whether two numbers are equal, after converting them if both have units that measure the same thing."""
    if one and other and one[0] == other[0]:
        return first.value * one[1] == second.value * other[1]
    return first.matches(second)


def measure_of(answer: str) -> tuple[str, Fraction] | None:
    """Return the measure of an answer that is a plain number."""
    number = None if answer.isdigit() else NUMBER.search(answer)
    return measure_at(answer, number.end()) if number else None


def value_of(match: re.Match[str]) -> Number | None:
    """Return the value of a match of `NUMBER`, or None if it is a time or a ratio, or divides by zero."""

    def part(name: str, default: str = "0") -> Fraction:
        return Fraction((match[name] or default).replace(",", "").replace(" ", ""))

    if match["time"]:
        return None
    try:
        if match["value"]:
            value = part("value") / part("divisor", "1") * Fraction(10) ** int(match["exponent"] or 0)
        elif match["top"]:
            value = part("whole") + part("top") / part("bottom")
        else:
            value = part("mixed") + part("part") / part("parts")
    except ZeroDivisionError:
        return None
    value *= SCALES.get((match["scale"] or "").lower(), 1)
    return Number(-value if match["sign"] or match["late_sign"] else value, bool(match["percent"]))


def plain_number(text: str) -> Number | None:
    """Return the value of a text that is one number, apart from `x =`, a currency and units, or else None."""
    if text.isascii() and text.isdigit() and len(text) <= 1000:
        return Number(Fraction(int(text)), False)
    text = as_plain_text(text)
    lead = _LEAD.match(text)
    match = NUMBER.match(text := text[lead.end() if lead else 0 :])
    if not match or not _UNITS.fullmatch(text, match.end()):
        return None
    return (
        None if GOES_ON.match(text, match.end()) or DENIED_AFTER.match(text, match.end()) else value_of(match)
    )
