"""Plain numbers as people and models write them, read exactly."""

import re
import unicodedata
from fractions import Fraction
from typing import NamedTuple

_CHARACTERS = {
    **{code: chr(code - 0xFEE0) for code in range(0xFF01, 0xFF5F)},  # Full-width ASCII.
    **dict.fromkeys(map(ord, "\u2212\u2010\u2011\u2012\u2013\ufe63"), "-"),
    **dict.fromkeys(map(ord, "\u00a0\u2009\u202f\u3000"), " "),
    **{
        ord(fraction): " " + unicodedata.normalize("NFKC", fraction).replace("\u2044", "/")
        for fraction in "½⅓⅔¼¾⅕⅖⅗⅘⅙⅚⅛⅜⅝⅞"
    },
    ord("\u2019"): "'",
    ord("\u2044"): "/",
    ord("\u3002"): ". ",
    ord("\u00d7"): r"\times ",
    ord("π"): r"\pi ",
    ord("√"): r"\sqrt ",
}
_SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻", "0123456789-")
_DECORATION = re.compile(r"`|__|\b_([^_\n]{1,40})_\b|\b(?:USD?|EUR|GBP|Rs\.?) ?(?=\$?\d)")
_MINUS = re.compile(r"\b(?:[Nn]egative |((?:is|was|be|equals|of) )(?:minus|-) )(?=\d)")
_GROUPING = re.compile(r"(?<=\d)(?:,\\! ?|\{,\}|\\[,;! ] ?)(?=\d{3}(?!\d))")

_INTEGER = r"(?:\d{1,3}(?:,\d{3}){1,300}(?!,?\d)|\d{1,3}(?:[ ]\d{3}){1,300}(?!\d)|\d{1,1000}(?!\d))"
_DECIMAL = rf"(?:{_INTEGER}(?:\.\d{{1,1000}}(?!\d))?|\.\d{{1,1000}}(?!\d))"
_SCALES = {"dozen": 12, "hundred": 100, "thousand": 1000}
_SCALES |= {"million": 10**6, "billion": 10**9, "trillion": 10**12}
NUMBER = re.compile(
    rf"""(?<![A-Za-z\d_^])(?<![^.]\.)(?<!^\.)(?<!\^\{{)(?<!\^-)(?<!\^\{{-)
    (?P<sign>(?<![)\]}}])-)?(?:\\?[$€£¥₹]\ ?)?(?P<late_sign>(?<=[$€£¥₹])-)?
    (?: (?P<whole>\d{{1,30}}\ ?)?\\[dt]?frac\{{(?P<top>-?{_DECIMAL})\}}\{{(?P<bottom>{_DECIMAL})\}}
      | (?P<mixed>\d{{1,30}})\ +(?P<part>\d{{1,30}})/(?P<parts>\d{{1,30}})(?!\d)
      | (?P<value>{_DECIMAL})
        (?: \ ?/\ ?(?P<divisor>{_DECIMAL})
          | (?:[eE]|\ *(?:\\times|\\cdot|[x*])\ *10\^\{{?)(?P<exponent>[-+]?\d{{1,3}})(?!\d)\}}? )? )
    (?:\ (?P<scale>(?i:{"|".join(_SCALES)}))\b)?
    (?P<percent>\ ?(?:\\?%|percent\b))?""",
    re.VERBOSE,
)
_TEXT_COMMAND = re.compile(r"\\(?:text|textbf|mathrm|mathbf|mbox|textrm)\s*\{([^{}]*)\}")
_ASSIGNMENT = re.compile(r"^[A-Za-z]\w{0,20} ?= ?")
# Words of two letters or more, a degree mark, or a one-letter unit that no one takes for a variable.
_UNITS = re.compile(
    r"(?:\^\{?\\circ\}?[CF]?|°[CF]?|[ /]*+(?!(?:or|not)\b)[^\W\d_]{2,}+|[ /]*+[mgslLhCFNVWJK](?![A-Za-z])"
    r"|(?<=[a-z])\^?\{?[23]\}?|[ .$€£])*+"
)
# This matches what makes a number only the start of a value: a variable, a power or a function directly after
# it, or words such as "squared" and "and a half".
GOES_ON = re.compile(
    r"(?!(?:[kmc]?[mglL][23]?|mph|kph|ft|in|yd|mi|lbs?|oz|hrs?|mins?|sec|s|h|[ap]m|st|nd|rd|th)\b)[A-Za-z]"
    r"|\^(?!\{?\\circ)| ?\\(?:pi|sqrt)"
    r"| +(?:pi|sqrt|squared|cubed|factorial|and a (?:half|third|quarter)"
    r"|halves|thirds|fourths|fifths|tenths)\b"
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


def normalise(text: str) -> str:
    """Give signs, digits and digit groups one spelling each, and remove markdown."""
    if not text.isascii():
        text = re.sub("[⁰¹²³⁴⁵⁶⁷⁸⁹⁻]+", lambda power: f"^{{{power[0].translate(_SUPERSCRIPTS)}}}", text)
        text = text.translate(_CHARACTERS)
    if "**" in text:
        text = re.sub(r"(?<=\d)\*\*(?=\d)", "^", text).replace("**", "")
    text = _MINUS.sub(r"\1-", _DECORATION.sub(r"\1", text))
    return _GROUPING.sub(",", text)


def without_text_commands(text: str) -> str:
    r"""Replace each LaTeX text command, such as `\text{cm}`, with a space and its content."""
    return _TEXT_COMMAND.sub(r" \1", text)


def value_of(match: re.Match[str]) -> Number | None:
    """Return the value of a match of `NUMBER`, or None if it divides by zero."""

    def part(name: str, default: str = "0") -> Fraction:
        return Fraction((match[name] or default).replace(",", "").replace(" ", ""))

    try:
        if match["value"]:
            value = part("value") / part("divisor", "1") * Fraction(10) ** int(match["exponent"] or 0)
        elif match["top"]:
            value = part("whole") + part("top") / part("bottom")
        else:
            value = part("mixed") + part("part") / part("parts")
    except ZeroDivisionError:
        return None
    value *= _SCALES.get((match["scale"] or "").lower(), 1)
    return Number(-value if match["sign"] or match["late_sign"] else value, bool(match["percent"]))


def plain_number(text: str) -> Number | None:
    """Return the value of a text that is one number, apart from `x =`, a currency and units, or else None."""
    if text.isascii() and text.isdigit() and len(text) <= 1000:
        return Number(Fraction(int(text)), False)
    text = re.sub(r"(?:\\[,;! ]|[\s~])+", " ", without_text_commands(text)).strip()
    text = _ASSIGNMENT.sub("", text).removeprefix("+")
    match = NUMBER.match(text)
    if not match or not _UNITS.fullmatch(text, match.end()) or GOES_ON.match(text, match.end()):
        return None
    return value_of(match)
