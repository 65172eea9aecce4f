"""A list that is kept on disk, for drawing at random from more rows than memory should hold."""

import pickle
import tempfile
from array import array
from pathlib import Path
from typing import Generic, Self, TypeVar

T = TypeVar("T")


class DiskList(Generic[T]):
    """An append-only list whose items are pickled into a temporary file in `folder`.

    The file has no name, so no other process can write to it and a kill leaves nothing behind.
    """

    def __init__(self, folder: Path) -> None:
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115 (closed with the list)
        self._ends = array("q", [0])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def __len__(self) -> int:
        return len(self._ends) - 1

    def append(self, item: T) -> int:
        """Add an item, and return its index."""
        self._file.seek(self._ends[-1])
        pickle.dump(item, self._file)
        self._ends.append(self._file.tell())
        return len(self) - 1

    def __getitem__(self, index: int) -> T:
        self._file.seek(self._ends[index])
        return pickle.load(self._file)
