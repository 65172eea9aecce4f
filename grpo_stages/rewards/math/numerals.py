"""Turning numbers in words, and those with 万 or 億, into digits."""

import re
from decimal import Decimal

from .languages import chinese, english
from .languages.merged import HAN, NUMERALS, WORDS

_NEAR = 30
_DIGITS = r"\d{1,30}(?:,\d{3}){0,9}(?:\.\d{1,30})?"
_HAN_PIECES = "".join(word for word in NUMERALS if not word.isascii())
_MULTIPLIERS = "".join(word for word in _HAN_PIECES if NUMERALS[word] >= 10)
_MULTIPLIER = rf"(?!{chinese.KILO_UNITS})[{_MULTIPLIERS}]"
_IN_HAN = rf"(?:(?!{chinese.KILO_UNITS})[{_HAN_PIECES}]){{1,30}}"
_HAN_DIGITS = rf"[{_HAN_PIECES.translate(dict.fromkeys(map(ord, _MULTIPLIERS)))}]{{1,30}}"
_MIXED = re.compile(rf"(?<![\d.])(?:{_DIGITS} ?(?:{_MULTIPLIER}){{1,3}}零?){{1,6}}(?:{_DIGITS})?")
_PART = rf"(?<![\d{_HAN_PIECES}])(\d{{1,30}}|{_IN_HAN})"
_FRACTION = re.compile(rf"(?:{_PART}{WORDS.mixed_fraction})?{_PART}{WORDS.fraction}({_DIGITS}|{_IN_HAN})")
_HAN_NUMERAL = re.compile(rf"{_IN_HAN}(?:{chinese.POINT}{_HAN_DIGITS}(?![十分]))?")
_SHORTENED = re.compile(rf"[百千万萬][1-9一二三四五六七八九](?![\d{_HAN_PIECES}]|[.,]\d)")
_WRAPPED = re.compile(rf"(?<=\d)(?:\\[,;! ]|[ ~])*\\(?:text|mathrm|mbox)\{{ ?({_MULTIPLIER}[^{{}}]*)\}}")
_IN_MATHS = re.compile(rf"(?:\$|\\\() ?({_DIGITS}) ?(?:\$|\\\)) ?(?={_MULTIPLIER})")
_ENGLISH_NUMERAL = re.compile(english.NUMERAL, re.I)
_ENGLISH_WORDS = frozenset(english.NUMERALS) - english.SCALES.keys()
_PIECE = re.compile(rf"{_DIGITS}|[a-z]+|.")
_IDIOM, _WEAK = re.compile(WORDS.idiom), re.compile(WORDS.weak_numeral)
_MARKED = re.compile(rf"(?:{WORDS.mark}|####|<answer>|\\boxed\{{(?:\\text\w*\{{)?)\s*$")
_LEAD = re.compile(
    rf"(?:{WORDS.result_lead}|{WORDS.before_number}|{WORDS.minus}|=|{WORDS.morning}|{WORDS.afternoon}) ?$"
)
_JOINER = re.compile(rf"{WORDS.counter}? ?(?:,? ?(?:{WORDS.conjunction}|{WORDS.through}|.?か)|,) ?")
_LAST_WORDS = re.compile(
    rf"(?:(?: [a-z]+){{0,2}}|{WORDS.counter}?{HAN}{{0,2}}{WORDS.sentence_ending}?) ?(?:[.!\n]|$)"
)
_JOINED = re.compile(rf"\d(?:{_JOINER.pattern})$")
_UNIT_OR_END = re.compile(
    rf"(?!{HAN})|{WORDS.counter}|{WORDS.sentence_ending}|{WORDS.conjunction}|{WORDS.o_clock}|{WORDS.denial_after}|か"
)


def _value(text: str) -> str:
    """Return the digits of a numeral such as "two hundred and five", "二十三" or "2万3000"."""
    total = section = Decimal(0)  # What has been multiplied by a thousand or more, and what follows that.
    last, largest, denominator = None, 0, ""
    for piece in _PIECE.findall(text.lower()):
        value = Decimal(piece.replace(",", "")) if piece[0] in "0123456789" else NUMERALS.get(piece)
        if value is None:
            parts = english.DENOMINATORS.get(piece) or english.DENOMINATORS.get(piece.removesuffix("s"))
            denominator = f"/{parts}" if parts else denominator
        elif piece not in english.SCALES and piece not in _MULTIPLIERS:
            is_next_digit = piece in _HAN_PIECES  # As in 二〇二四.
            last = (last or 0) * (10 if is_next_digit else 1) + Decimal(value)
        elif value < (1000 if piece.isascii() else 10**4):
            section, last = section + (last or 1) * value, None
        else:
            section += last or 0
            total = ((total + section) or 1) * value if value > largest else total + section * value
            section, last, largest = Decimal(0), None, max(largest, int(value))
    return f"{(total + section + (last or 0)).normalize():f}{denominator}"


def _in_full(text: str) -> str:
    """Write out the unit that spoken Chinese leaves off: 一万五 is 15,000. In Japanese it is 10,005."""
    if re.search("[\u3040-\u30ff]", text):
        return text
    return _SHORTENED.sub(lambda match: match[0] + {"百": "十", "千": "百"}.get(match[0][0], "千"), text)


def _with_decimals(text: str) -> str:
    whole, *decimals = re.split(chinese.POINT, text)
    return ".".join([_value(whole), *("".join(str(NUMERALS[digit]) for digit in each) for each in decimals)])


def _fraction(match: re.Match[str]) -> str:
    whole, bottom, top = (part and _value(part) for part in match.groups())
    return f"{top}%" if match[2] == "百" and not whole else f"{whole or ''} {top}/{bottom}".lstrip()


def _is_number(text: str, match: re.Match[str], before: str, has_digits: bool) -> bool:
    """Whether a numeral is an answer, or a rival of one. Most in prose are neither."""
    after = text[match.end() : match.end() + _NEAR]
    if _IDIOM.match(text, match.start()) or not _UNIT_OR_END.match(after):
        return False
    joiner = _JOINER.match(after)
    if _MARKED.search(before) or _JOINED.search(before) or (joiner and after[joiner.end() :][:1].isdigit()):
        return True
    if not before.strip(" \n*$(-") and not has_digits:
        return not (_WEAK.fullmatch(match[0]) and re.match(r" ?\w", after))
    # Otherwise it must be the result with which a sentence ends, and no other sentence may have digits.
    if has_digits and not re.search(r"\d[^.\n]*$", before):
        return False
    return bool(_LEAD.search(before) and (joiner or _LAST_WORDS.match(after)))


def _spelt_out(text: str, numeral: re.Pattern[str]) -> str:
    has_digits, pieces, before, position = re.search(r"\d", text) is not None, [], "", 0
    for match in numeral.finditer(text):
        before = (before + text[position : match.start()])[-_NEAR:]
        number = _with_decimals(match[0]) if _is_number(text, match, before, has_digits) else match[0]
        pieces += [text[position : match.start()], number]
        before, position = before + number, match.end()
    return "".join([*pieces, text[position:]])


def with_digits(text: str, words: set[str]) -> str:
    """Write the numbers of a text in digits. `words` are its English words, in lower case."""
    if not text.isascii():
        text = _in_full(_WRAPPED.sub(r"\1", _IN_MATHS.sub(r"\1", text)))
        text = _FRACTION.sub(_fraction, _MIXED.sub(lambda match: _value(match[0]), text))
        text = _spelt_out(text, _HAN_NUMERAL)
    return text if _ENGLISH_WORDS.isdisjoint(words) else _spelt_out(text, _ENGLISH_NUMERAL)
