"""A prompt set that is stored in a run, kept as Arrow so that only the rows in use become Python objects."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from ...storage import Row
from ..core.prompts import stored_prompt


class PromptTable:
    """A stored table of prompts. `layout` gives the source's column for each role, such as `answer`."""

    def __init__(self, table: pa.Table, layout: Mapping[str, str | None]) -> None:
        self._table = table
        self._layout = layout

    @property
    def has_answers(self) -> bool:
        """Whether the source had a column of gold answers."""
        return self._layout["answer"] is not None

    def columns(self, row: Row) -> dict[str, Any]:
        """Rebuild the source's row from a stored row, without any column named `prompt`."""
        apart = {self._layout["prompt"]: stored_prompt(row), self._layout["answer"]: row["answer"]}
        restored = {
            name: value for name, value in apart.items() if name and name != "prompt" and "." not in name
        }
        return restored | json.loads(row["columns"])

    def __len__(self) -> int:
        return self._table.num_rows

    def take(self, numbers: Sequence[int]) -> list[Row]:
        """Return the rows with these numbers, in the order given."""
        return [self._table.slice(number, 1).to_pylist()[0] for number in numbers]

    def by_id(self, prompt_ids: Iterable[str]) -> dict[str, Row]:
        """Return the rows with these prompt ids, keyed by id. An unknown id is left out."""
        wanted = pc.is_in(self._table["prompt_id"], pa.array(set(prompt_ids), pa.string()))
        return {row["prompt_id"]: row for row in self._table.filter(wanted).to_pylist()}

    def shuffled(self, start: int, stop: int) -> list[Row]:
        """Return a slice of the prompts, sorted by id.

        Ids are hashes, so the order is as good as random and is the same in every run.
        """
        first = pc.bottom_k_unstable(self._table["prompt_id"], min(stop, len(self))).to_pylist()
        return sorted(self.take(first), key=lambda row: row["prompt_id"])[start:]
