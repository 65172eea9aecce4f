"""The tables of all languages as one, since a rollout may mix them."""

from . import chinese, english, japanese
from .words import Words

_LANGUAGES = (english, japanese, chinese)
WORDS = Words(
    *(
        f"(?i:{'|'.join(filter(None, column))})"
        for column in zip(*(language.WORDS for language in _LANGUAGES), strict=True)
    )
)
NUMERALS = {word: value for language in _LANGUAGES for word, value in language.NUMERALS.items()}
MEASURES = {unit: size for language in _LANGUAGES for unit, size in language.MEASURES.items()}
HAN = "[\u3040-\u9fff]"  # Kana and Chinese characters, which are written without spaces.
