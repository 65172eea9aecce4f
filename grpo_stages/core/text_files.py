"""Opening a text file, which may be gzipped, in whatever encoding it was saved."""

import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

import chardet

from ...storage.errors import UserError
from .log import log

MAX_ROW_CHARACTERS = 2**24
EXAMINED_BYTES = 2**25


def _open_bytes(path: Path) -> Any:
    return gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")


@contextmanager
def _explained(path: Path, cure: str = "") -> Iterator[None]:
    try:
        yield
    except UnicodeError as error:
        raise UserError(f"{path} is not text in {cure}") from error
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise UserError(f"Cannot read {path}: {reason}. Check the file and its path.") from error


def detect_encoding(path: Path) -> str:
    """Return chardet's guess at the file's encoding. An ASCII file is reported as UTF-8."""
    with _explained(path), _open_bytes(path) as file:
        guess = chardet.detect(
            file.read(EXAMINED_BYTES),
            encoding_era=chardet.EncodingEra.MODERN_WEB,
            max_bytes=EXAMINED_BYTES,
            prefer_superset=False,
            compat_names=False,
        )["encoding"]
    return "utf-8" if guess in (None, "ascii") else guess


def name_guess(path: Path | str, guess: str, shown: str, cure: str = "") -> str:
    """Return the warning that a file is read in a guessed encoding that is not Unicode.

    `shown` quotes the file, so that the user can see whether the guess is right. `cure` is another remedy.
    """
    return f"{path} is not Unicode, and is read as {guess}. {shown} If that is wrong, {cure}save it as UTF-8."


@contextmanager
def open_text(path: Path, encoding: str | None = None) -> Iterator[TextIO]:
    """Open a text file, and read any line ending as a newline.

    With no `encoding`, it is detected. A warning names a detected encoding that is not Unicode.
    """
    cure = "Save it as UTF-8" + (", or give the right `encoding` beside its `path`." if encoding else ".")
    chosen = encoding or detect_encoding(path)
    with _explained(path, f"{chosen}. {cure}"), io.TextIOWrapper(_open_bytes(path), chosen) as file:
        if not encoding and not chosen.startswith("utf"):
            line = next((line.strip() for line in file if not line.isascii()), "")
            log.warning("%s", name_guess(path, chosen, f"It has the line {line[:200]!r}."))
            file.seek(0)
        yield file
