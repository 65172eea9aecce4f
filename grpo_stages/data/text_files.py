"""Opening text in whatever encoding it was saved."""

import codecs
from pathlib import Path
from typing import TextIO

from grpo_flow.storage.errors import UserError

_MARKS = [  # UTF-32's little-endian mark begins with UTF-16's.
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
]


def _decodes(path: Path, encoding: str) -> bool:
    try:
        with path.open(encoding=encoding) as file:
            while file.read(2**20):
                pass
    except UnicodeError:
        return False
    return True


def open_text(path: Path) -> TextIO:
    try:
        with path.open("rb") as file:
            start = file.read(4)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    marked = [encoding for mark, encoding in _MARKS if start.startswith(mark)]
    for encoding in marked[:1] or ["utf-8-sig", "cp1252"]:
        if _decodes(path, encoding):
            return path.open(encoding=encoding)
    raise UserError(f"{path} is not text in a known encoding. Save it as UTF-8.")
