"""Comparing two results of one stage, file by file and column by column."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import BaseModel, computed_field

from .artifact import Artifact
from .buckets.locations import shown
from .manifest import FileRecord, flatten

if TYPE_CHECKING:
    import pyarrow as pa


class Difference(BaseModel):
    """One way in which two results of a stage differ: in a whole file, or in one column of a table."""

    file: str
    column: str | None = None
    change: str  # What changed, in words.
    largest: float | None = None  # The largest absolute difference, if both sides are floats of one shape.
    mean_before: float | None = None
    mean_after: float | None = None

    @property
    def place(self) -> str:
        """The file's name, followed by the column's if there is one."""
        return self.file if self.column is None else f"{self.file}, {self.column}"

    @property
    def description(self) -> str:
        """The change in words, with the largest difference and the means where they are known."""
        largest = "" if self.largest is None else f", by up to {self.largest:.3g}"
        known = self.mean_before is not None and self.mean_after is not None
        means = f" (mean {self.mean_before:.4g} -> {self.mean_after:.4g})" if known else ""
        return self.change + largest + means

    def __str__(self) -> str:
        return f"{self.place}: {self.description}"


class Comparison(BaseModel):
    """How a rerun of a stage differs from the original. `original` and `rerun` are the two folders."""

    original: str
    rerun: str
    settings: dict[str, tuple[object, object]]  # Each setting that changed -> its old and new value.
    differences: list[Difference]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def identical(self) -> bool:
        """Whether the files have the same contents. The settings may still differ."""
        return not self.differences


def _column_difference(
    file: str, name: str, before: "pa.ChunkedArray", after: "pa.ChunkedArray"
) -> Difference | None:
    import numpy as np
    import pyarrow as pa
    import pyarrow.compute as pc

    if before.equals(after):
        return None
    # Values are compared by their `repr`, so that NaN equals NaN.
    changed = sum(
        repr(old) != repr(new) for old, new in zip(before.to_pylist(), after.to_pylist(), strict=True)
    )
    if not changed:
        return None
    difference = Difference(file=file, column=name, change=f"{changed} of {len(before)} rows differ")
    leaves = [
        pc.list_flatten(column) if pa.types.is_list(column.type) else column for column in (before, after)
    ]
    if all(pa.types.is_floating(leaf.type) or pa.types.is_boolean(leaf.type) for leaf in leaves):
        difference.mean_before, difference.mean_after = (pc.mean(leaf).as_py() for leaf in leaves)
        old, new = (leaf.cast(pa.float64()).to_numpy() for leaf in leaves)
        if pa.types.is_floating(leaves[0].type) and np.array_equal(np.isfinite(old), np.isfinite(new)):
            difference.largest = float(np.abs(old - new)[np.isfinite(old)].max(initial=0))
    return difference


def _table_differences(file: str, before: "pa.Table", after: "pa.Table") -> Iterator[Difference]:
    if before.num_rows != after.num_rows:
        yield Difference(file=file, change=f"{before.num_rows} rows before, {after.num_rows} now")
        return
    for name in dict.fromkeys([*before.column_names, *after.column_names]):
        if name not in before.column_names or name not in after.column_names:
            yield Difference(file=file, column=name, change="new" if name in after.column_names else "gone")
        elif difference := _column_difference(file, name, before[name], after[name]):
            yield difference


def differences(original: Artifact, folder: Path, files: dict[str, FileRecord]) -> Iterator[Difference]:
    """Yield the differences between an artifact and another result, whose `files` are in `folder`."""
    import pyarrow.parquet as pq

    old = original.manifest.files
    for name in dict.fromkeys([*old, *files]):
        if name not in old or name not in files:
            yield Difference(file=name, change="new" if name in files else "gone")
        elif old[name].sha256 == files[name].sha256:
            continue
        elif name.endswith(".parquet"):
            tables = (pq.ParquetFile(path).read() for path in (original.file(name), folder / name))
            yield from _table_differences(name, *tables)
        else:
            yield Difference(file=name, change="differs")


def compare(original: Artifact, rerun: Artifact) -> Comparison:
    """Compare the settings and the files of an artifact with those of its rerun."""
    old, new = (dict(flatten(artifact.manifest.settings)) for artifact in (original, rerun))
    for name in rerun.table_names:
        rerun.file(f"{name}.parquet")  # This fetches it, if the rerun lies in a bucket.
    return Comparison(
        original=shown(original.path),
        rerun=shown(rerun.path),
        settings={key: (old.get(key), new.get(key)) for key in old | new if old.get(key) != new.get(key)},
        differences=list(differences(original, rerun.path, rerun.manifest.files)),
    )
