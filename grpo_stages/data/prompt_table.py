"""A pinned prompt set, kept as Arrow so that only the rows in use become Python objects."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from ...storage import Row
from ..core.prompts import stored_prompt


class PromptTable:
    def __init__(self, table: pa.Table, layout: Mapping[str, str | None]) -> None:
        self._table = table
        self._layout = layout

    @property
    def has_answers(self) -> bool:
        return self._layout["answer"] is not None

    def columns(self, row: Row) -> dict[str, Any]:
        """The row as it was read, less any column named `prompt`."""
        apart = {self._layout["prompt"]: stored_prompt(row), self._layout["answer"]: row["answer"]}
        restored = {
            name: value for name, value in apart.items() if name and name != "prompt" and "." not in name
        }
        return restored | json.loads(row["columns"])

    def __len__(self) -> int:
        return self._table.num_rows

    def take(self, numbers: Sequence[int]) -> list[Row]:
        return [self._table.slice(number, 1).to_pylist()[0] for number in numbers]

    def by_id(self, prompt_ids: Iterable[str]) -> dict[str, Row]:
        wanted = pc.is_in(self._table["prompt_id"], pa.array(set(prompt_ids), pa.string()))
        return {row["prompt_id"]: row for row in self._table.filter(wanted).to_pylist()}

    def shuffled(self, start: int, stop: int) -> list[Row]:
        """A slice of the prompts in the order of their ids: hashes, so random but alike in all runs."""
        first = pc.bottom_k_unstable(self._table["prompt_id"], min(stop, len(self))).to_pylist()
        return sorted(self.take(first), key=lambda row: row["prompt_id"])[start:]
