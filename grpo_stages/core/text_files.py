"""Opening text in whatever encoding it was saved."""

import codecs
import gzip
import io
import logging
import re
import zlib
from pathlib import Path
from typing import IO, TextIO

from ...storage.errors import UserError

log = logging.getLogger("grpo_flow")

MAX_ROW_CHARACTERS = 2**24
_SAMPLE_BYTES = 2**20
_MARKS = [  # UTF-32's little-endian mark begins with UTF-16's.
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
]
_WINDOWS_PAGES = [f"cp{page}" for page in (*range(1250, 1259), 874, 932, 949, 950)] + ["gb18030"]


def _open_bytes(path: Path) -> IO[bytes]:
    return gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")  # type: ignore[return-value]


def _first_undecodable(path: Path, encoding: str) -> bytes | None:
    """A block that the encoding cannot decode, if the file has one."""
    decoder = codecs.getincrementaldecoder(encoding)()
    with _open_bytes(path) as file:
        while True:
            block = file.read(_SAMPLE_BYTES)
            try:
                decoder.decode(block, final=not block)
            except UnicodeError:
                return block
            if not block:
                return None


def _code_page(sample: bytes) -> str | None:
    """The Windows code page of text that is not UTF-8. None if it looks like damaged UTF-8."""
    replaced = sample.decode("utf-8", "replace")
    if len(re.findall(r"[^\x00-\x7f\ufffd]", replaced)) >= replaced.count("\ufffd"):
        return None
    # Western text has an accent here and there. Other scripts have whole words of high bytes.
    if not re.search(rb"[\x80-\xff]{4}", sample):
        return "cp1252"
    from charset_normalizer import from_bytes

    best = from_bytes(sample.rpartition(b"\n")[0] or sample, cp_isolation=_WINDOWS_PAGES).best()
    return best.encoding if best else None


def _detect(path: Path) -> str | None:
    with _open_bytes(path) as file:
        start = file.read(4096)
    if marked := [encoding for mark, encoding in _MARKS if start.startswith(mark)]:
        return marked[0]
    if start.count(0) > len(start) / 8:
        return "utf-16-le" if start[1::2].count(0) > start[::2].count(0) else "utf-16-be"
    block = _first_undecodable(path, "utf-8")
    if block is None:
        return "utf-8-sig"
    if page := _code_page(block):
        log.warning("%s is not UTF-8, and is read as %s. If that is wrong, save it as UTF-8.", path, page)
    return page


def open_text(path: Path, encoding: str | None = None) -> TextIO:
    """With any line ending read as a newline."""
    try:
        encoding = encoding or _detect(path)
        if encoding is None or (encoding != "utf-8-sig" and _first_undecodable(path, encoding) is not None):
            raise UserError(f"{path} is not text in {encoding or 'a known encoding'}. Save it as UTF-8.")
        return io.TextIOWrapper(_open_bytes(path), encoding)
    except (OSError, EOFError, LookupError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise UserError(f"Cannot read {path}: {reason}. Check the file and its path.") from error
