"""A file of JSON lines that only grows, for results that must be stored the moment they arrive."""

import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from .artifact import Row
from .files import flush, hash_value

CHECKSUM_DIGITS = 16


def _entry(line: bytes) -> Row | None:
    try:
        entry = json.loads(line)
        return entry if entry.pop("checksum") == hash_value(entry)[:CHECKSUM_DIGITS] else None
    except (ValueError, LookupError, AttributeError, TypeError):
        return None


class Journal:
    """A series of entries, each on its own line with a checksum. Only the run's writer may append."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._is_whole = False  # Whether the file is known to end with a complete line.

    def _lines(self) -> Iterator[bytes]:
        """Yield the complete lines. A kill in the middle of a write can leave a last one that is not."""
        if self.path.is_file():
            with self.path.open("rb") as file:
                yield from (line for line in file if line.endswith(b"\n"))

    def __iter__(self) -> Iterator[Row]:
        """Yield the entries that are undamaged, oldest first."""
        return filter(None, map(_entry, self._lines()))

    def damaged_lines(self) -> list[int]:
        """Return the numbers of the lines that do not match their checksums."""
        return [number for number, line in enumerate(self._lines(), 1) if _entry(line) is None]

    def append(self, entries: Iterable[Row], *, durably: bool = True) -> None:
        """Add entries. They survive a kill, and with `durably` a power cut too."""
        lines = [json.dumps(each | {"checksum": hash_value(each)[:CHECKSUM_DIGITS]}) for each in entries]
        if not self._is_whole:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.path.touch()
            os.truncate(self.path, sum(map(len, self._lines())))
            flush(self.path.parent)
        self._is_whole = False
        with self.path.open("a", encoding="ascii") as file:
            file.write("".join(f"{line}\n" for line in lines))
        self._is_whole = True
        if durably:
            flush(self.path)
