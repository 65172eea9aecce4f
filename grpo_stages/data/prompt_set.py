"""The prompts that were kept from a source, with what was found while reading it."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from ...storage.schemas import SCHEMAS
from .columns import ColumnRoles

SCHEMA = SCHEMAS["prompts"]["train"]
PROBLEMS = {
    "empty": "empty",
    "total": "with a sheet's totals",
    "duplicate": "duplicate",
    "in_test_set": "also in the test set",
    "too_long": "too long",
    "unreadable_gold": "with an unreadable reference answer",
    "no_tests": "without tests",
    "comma_gold": "with a reference answer such as 1,5, which is kept and read as a list, not as a decimal",
}


@dataclass
class PromptSet:
    """The prompts kept from one source, with a count of the rows read and of the problems found."""

    source: str
    layout: ColumnRoles
    columns: list[str]
    rows: int = 0
    has_answers: bool = False
    has_tools_column: bool = False
    problems: Counter[str] = field(default_factory=Counter)
    first_problem: dict[str, str] = field(default_factory=dict)
    preview: list[dict[str, Any]] = field(default_factory=list)
    batches: list[pa.RecordBatch] = field(default_factory=list)
    warnings: dict[str, str] = field(default_factory=dict)  # The first of each kind.
    weight: float | None = None
    parts: dict[str, "PromptSet"] = field(default_factory=dict)  # By name, if it has several sources.

    @property
    def table(self) -> pa.Table:
        """The kept prompts, as one Arrow table in the stored schema."""
        return pa.Table.from_batches(self.batches, self.batches[0].schema if self.batches else SCHEMA)

    def note(self, problem: str, place: str) -> None:
        """Count a problem, which is a key of `PROBLEMS`, and remember where it first occurred."""
        self.problems[problem] += 1
        self.first_problem.setdefault(problem, place)

    def describe_problems(self) -> str:
        """Return the problems as text, such as "3 duplicate (first at line 7)"."""
        counts = self.problems.items()
        return ", ".join(
            f"{count} {PROBLEMS[name]} (first at {self.first_problem[name]})" for name, count in counts
        )

    def summary(self) -> dict[str, Any]:
        """Return the counts and the column roles, as the manifest of the `prompts` stage stores them."""
        counts = {name: self.problems[name] for name in PROBLEMS}
        summary = {"rows": self.rows, "kept": self.table.num_rows, **counts, "layout": self.layout._asdict()}
        sources = {name: part.summary() | {"weight": part.weight} for name, part in self.parts.items()}
        return summary | ({"by_source": sources} if sources else {})

    def describe(self, title: str) -> Iterator[str]:
        """Yield a line for each of the set's sources, with its size and its problems."""
        for name, part in self.parts.items():
            yield from part.describe(
                f"{title} {name}" + (f", with weight {part.weight:g}" if part.weight else "")
            )
        if not self.parts:
            problems = f" Found {self.describe_problems()}." if self.problems else ""
            kept = self.table.num_rows
            yield f"{title}: {kept:,} prompts from {self.rows:,} rows of {self.source}.{problems}"

    def hold_out(self, count: int) -> "PromptSet":
        """Remove the `count` prompts with the highest ids, and return them as a test set.

        Ids are hashes, so the choice is as good as random and does not depend on the order of the rows.
        """
        ids = self.table["prompt_id"]
        test = self._split_off(pc.min(ids.take(pc.top_k_unstable(ids, count))))
        test.rows = count
        return test

    def _split_off(self, lowest_id: pa.Scalar) -> "PromptSet":
        test = PromptSet(self.source, self.layout, self.columns)
        test.parts = {name: part._split_off(lowest_id) for name, part in self.parts.items()}
        for index, batch in enumerate(self.batches):
            is_test = pc.greater_equal(batch["prompt_id"], lowest_id)
            test.batches.append(batch.filter(is_test))
            self.batches[index] = batch.filter(pc.invert(is_test))
        return test


def mixed(parts: dict[str, PromptSet]) -> PromptSet:
    """Join several sources, one after another. Their table gains the column `source`."""
    first, *others = sets = list(parts.values())
    if not others:
        return first
    columns = [name for name in first.columns if all(name in each.columns for each in others)]
    whole = PromptSet(", ".join(each.source for each in sets), first.layout, columns, parts=parts)
    whole.preview = first.preview
    for name, part in parts.items():
        whole.batches += [each.append_column("source", pa.repeat(name, len(each))) for each in part.batches]
        whole.rows, whole.problems = whole.rows + part.rows, whole.problems + part.problems
        whole.first_problem = part.first_problem | whole.first_problem
        whole.warnings |= {f"{name} {kind}": text for kind, text in part.warnings.items()}
        whole.has_tools_column |= part.has_tools_column
    return whole
