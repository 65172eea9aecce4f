"""What a stage has already computed before it commits, so that a failure or a kill does not lose it."""

from functools import cached_property
from typing import Any

from .address import Address
from .journal import Journal
from .run_folder import RunFolder

UNFINISHED = "unfinished"
UPLOAD_DELAY = 2.0  # Most stages commit sooner, so a bucket never needs their unfinished work.


class UnfinishedWork:
    """One stage's samples and reward values, each under a hash of what it was computed from."""

    def __init__(self, folder: RunFolder, address: Address) -> None:
        self._folder = folder
        self._journal = Journal(folder.path / UNFINISHED / f"{str(address).replace('/', '.')}.jsonl")

    @cached_property
    def _values(self) -> dict[str, Any]:
        return {entry["key"]: entry["value"] for entry in self._journal}

    def find(self, key: str) -> Any:
        """Return the value that an earlier attempt stored under this key, or None."""
        return self._values.get(key)

    def add(self, values: dict[str, Any]) -> None:
        """Store JSON values under their keys."""
        self._journal.append(({"key": key, "value": value} for key, value in values.items()), durably=False)
        self._folder.mirror.appended(self._journal.path, UPLOAD_DELAY)

    def discard(self) -> None:
        """Delete it all, once the stage's artifact is committed."""
        self._folder.delete(self._journal.path)
