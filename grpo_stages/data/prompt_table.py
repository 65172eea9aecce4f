"""A prompt set that is stored in a run, kept as Arrow so that only the rows in use become Python objects."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from ...storage import Row
from ..core.prompts import stored_prompt
from .order import batch_rows, mixed_rows


class PromptTable:
    """A stored table of prompts, with its summary from the `prompts` stage."""

    def __init__(self, table: pa.Table, summary: Mapping[str, Any]) -> None:
        self._table = table
        self._sources: Mapping[str | None, Any] = summary.get("by_source") or {None: summary}

    @property
    def has_answers(self) -> bool:
        """Whether a source had a column of reference answers."""
        return any(each["layout"]["answer"] is not None for each in self._sources.values())

    @property
    def is_weighted(self) -> bool:
        """Whether its sources take turns by weights of their own."""
        return any(each.get("weight") for each in self._sources.values())

    def batch(self, size: int, start: int, seed: int) -> list[Row]:
        """Return the rows of one batch of training, which follows `start` earlier prompts."""
        if self.is_weighted:
            weighted = [(each["kept"], each["weight"]) for each in self._sources.values() if each["kept"]]
            return self.take(mixed_rows(weighted, size, start, seed))
        return self.take(batch_rows(len(self), size, start, seed))

    def sources(self, prompt_ids: Sequence[str]) -> dict[str, list[int]]:
        """Return the places among these ids of each source's prompts. With only one source it is empty."""
        rows = self.by_id(prompt_ids) if None not in self._sources else {}
        places = {
            name: [at for at, each in enumerate(prompt_ids) if rows[each]["source"] == name]
            for name in self._sources
            if name
        }
        return {name: own for name, own in places.items() if own}

    def columns(self, row: Row) -> dict[str, Any]:
        """Rebuild the source's row from a stored row, without any column named `prompt`."""
        layout = self._sources[row.get("source")]["layout"]
        apart = {layout["prompt"]: stored_prompt(row), layout["answer"]: row["answer"]}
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
