"""Giving signs, digits, units and times one spelling each, so that the rules need to know only that."""

import re
import unicodedata

from .languages import english, japanese
from .languages.merged import WORDS
from .numerals import with_digits

_CHARACTERS = {
    **{code: chr(code - 0xFEE0) for code in range(0xFF01, 0xFF5F)},  # Full-width ASCII.
    **{code: unicodedata.normalize("NFKC", chr(code)) for code in range(0x3300, 0x33E0)},  # Units such as ㎠.
    **{ord(sign): unicodedata.normalize("NFKC", sign) for sign in "￥￡℃℉ℓ"},
    **dict.fromkeys(map(ord, "\u2212\u2010\u2011\u2012\u2013\ufe63"), "-"),
    **dict.fromkeys(map(ord, "\u00a0\u2009\u202f\u3000"), " "),
    **dict.fromkeys(map(ord, "「」『』"), ""),
    **{
        ord(fraction): " " + unicodedata.normalize("NFKC", fraction).replace("\u2044", "/")
        for fraction in "½⅓⅔¼¾⅕⅖⅗⅘⅙⅚⅛⅜⅝⅞"
    },
    ord("\u2019"): "'",
    ord("\u2044"): "/",
    ord("\u3001"): ", ",
    ord("\u3002"): ". ",
    ord("\u00d7"): r"\times ",
    ord("π"): r"\pi ",
    ord("√"): r"\sqrt ",
    ord("±"): r"\pm ",
}
_SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻", "0123456789-")
_DECORATION = re.compile(r"`|__|\b_([^_\n]{1,40})_\b|\b(?:USD?|EUR|GBP|Rs\.?) ?(?=\$?\d)")
_CURRENCIES = {"us", "usd", "eur", "gbp", "rs"}
_ONLY_LETTERS = {code: " " for code in range(128) if not chr(code).isalpha()}
_LOOSE_MINUS = re.compile(r" - (?<=[sef] - )\d")
_YEN = re.compile(r"\\(?<!\\\\)(?=\d)")  # Japanese spreadsheets save the yen sign as a backslash.
_GROUPING = re.compile(r"(?<=\d)(?:,\\! ?|\{,\}|\\[,;! ] ?)(?=\d{3}(?!\d))")
_HOUR = r"(?<![\d.:])(\d\d?)"
_MERIDIEM = rf"(?:(?P<am>{WORDS.morning})|{WORDS.afternoon})"
_SIGNS = [
    (re.compile(rf"{WORDS.plus_or_minus}(?=\d)"), r"\\pm "),
    (re.compile(rf"{WORDS.minus}(?=[\d\\])"), "-"),
    (re.compile(rf"{WORDS.root}(?=\d)"), r"\\sqrt "),
    (re.compile(rf"(?<=\d){WORDS.ratio}(?=\d)"), ":"),
]
_RATE = re.compile(rf"(?<![\d.])(\d\d?){japanese.TENTHS}(?:(\d){japanese.HUNDREDTHS})?")
_DURATION = re.compile(rf"(?<![\d./])(\d{{1,6}}) ?{WORDS.hours} ?(\d\d?) ?({WORDS.minutes})")
_CLOCK = re.compile(rf"{_HOUR}{WORDS.o_clock}(?:(\d\d?){WORDS.minutes}|({WORDS.half_past}))")
_MERIDIEM_FIRST = re.compile(rf"{_MERIDIEM} ?(?P<time>\d\d?(?::\d\d)?)(?:{WORDS.o_clock}|(?<=:\d\d))")
_MERIDIEM_LAST = re.compile(
    rf"(?P<time>\d)(?:\\?[ ,~])*(?P<open>\\(?:text|mathrm|mbox)\{{ ?)?{_MERIDIEM}(?(open) ?\}})"
)


def _with_meridiem(match: re.Match[str]) -> str:
    is_sentence_end = match[0].endswith(".") and re.match(
        r"\s+[A-Z]", match.string[match.end() : match.end() + 4]
    )
    return f"{match['time']} {'am' if match['am'] else 'pm'}{'.' if is_sentence_end else ''}"


def _signs_and_times(text: str) -> str:
    for pattern, sign in _SIGNS:
        text = pattern.sub(sign, text)
    text = _RATE.sub(lambda rate: f"{10 * int(rate[1]) + int(rate[2] or 0)}%", text)
    text = _DURATION.sub(lambda time: f"{60 * int(time[1]) + int(time[2])} {time[3]}", text)
    text = _CLOCK.sub(lambda time: f"{time[1]}:{30 if time[3] else int(time[2]):02}", text)
    return _MERIDIEM_LAST.sub(_with_meridiem, _MERIDIEM_FIRST.sub(_with_meridiem, text))


def normalise(text: str) -> str:
    """Give signs, digits, digit groups and times one spelling each, and remove markdown."""
    if text.isascii() and text.isdigit():
        return text
    if not text.isascii():
        text = re.sub("[⁰¹²³⁴⁵⁶⁷⁸⁹⁻]+", lambda power: f"^{{{power[0].translate(_SUPERSCRIPTS)}}}", text)
        text = text.translate(_CHARACTERS)
    if "**" in text:
        text = re.sub(r"(?<=\d)\*\*(?=\d)", "^", text).replace("**", "")
    words = set(text.lower().translate(_ONLY_LETTERS).split())
    if "`" in text or "_" in text or not _CURRENCIES.isdisjoint(words):
        text = _DECORATION.sub(r"\1", text)
    if "\\" in text or "{" in text:
        text = _YEN.sub("¥", _GROUPING.sub(",", text))
    text = with_digits(text, words)
    is_plain = text.isascii() and english.HINTS.isdisjoint(words) and not _LOOSE_MINUS.search(text)
    return text if is_plain else _signs_and_times(text)
