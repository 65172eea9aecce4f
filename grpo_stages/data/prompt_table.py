"""A pinned prompt set, kept as Arrow so that only the rows in use become Python objects."""

from collections.abc import Iterable, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from grpo_flow.storage.artifact import Row


class PromptTable:
    def __init__(self, table: pa.Table) -> None:
        self._table = table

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
