"""A committed stage output, and the draft that becomes one."""

import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .address import Address
from .buckets.downloads import fetch
from .buckets.locations import shown
from .catalog import STAGES
from .errors import DamagedRunError
from .files import hash_file
from .manifest import LOST, MANIFEST, PRUNED, FileRecord, Link, Manifest

if TYPE_CHECKING:
    import pyarrow as pa
    import pyarrow.parquet as pq

STREAMED_ROWS = 1024
Row = dict[str, Any]


class Artifact:
    """A small handle on the immutable folder of a committed stage.

    Every read is checked against the manifest. This is not a dataclass, because Prefect would walk through
    the fields of one, and it draws the edges of its graph by object identity.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest = Manifest.read(path / MANIFEST)
        self.address = Address.parse(self.manifest.address)
        self.id = self.manifest.id
        self.summary = self.manifest.summary
        self._checked: dict[str, tuple[int, int]] = {}  # File name -> size and ctime when it was hashed.

    def __repr__(self) -> str:
        return f"Artifact({self.address})"

    @property
    def link(self) -> Link:
        """The address and id by which a later manifest names this artifact as an input."""
        return Link(address=str(self.address), id=self.id)

    @property
    def is_pruned(self) -> bool:
        """Whether this is a checkpoint or a reward model whose weights `prune` has deleted."""
        facts = self.address.facts
        return (facts.is_checkpoint or facts.trains_reward_model) and (self.path / PRUNED).exists()

    @property
    def lost_files(self) -> list[str]:
        """The files of a round's checkpoint that were damaged and could not be rebuilt exactly.

        If there are any, the checkpoint at the round's last step is used in place of this one.
        """
        has_lost = self.address.facts.is_checkpoint and (self.path / LOST).exists()
        return (self.path / LOST).read_text().splitlines() if has_lost else []

    @property
    def kept_files(self) -> list[str]:
        """The files in the manifest that have been neither pruned nor lost."""
        is_pruned, lost = self.is_pruned, self.lost_files
        return [n for n in self.manifest.files if n.endswith(".parquet") or not (is_pruned or n in lost)]

    @property
    def table_names(self) -> list[str]:
        """The names of the artifact's tables, without the `.parquet` suffix."""
        return [name.removesuffix(".parquet") for name in self.manifest.files if name.endswith(".parquet")]

    def is_intact(self, name: str) -> bool:
        """Whether a file is as it was committed. In a run from a bucket, it is fetched if need be."""
        if self._is_intact_here(name):
            return True
        is_wanted = name in self.kept_files and self.path.is_dir()
        return is_wanted and fetch(self.path / name) and self._is_intact_here(name)

    def _is_intact_here(self, name: str) -> bool:
        """Check the file on this disk. It is hashed again only if it has been written to."""
        if not (path := self.path / name).is_file():
            return False
        state = path.stat().st_size, path.stat().st_ctime_ns
        if self._checked.get(name) != state and hash_file(path) != self.manifest.files[name].sha256:
            return False
        self._checked[name] = state
        return True

    def file(self, name: str) -> Path:
        """Return a file's path. Raise `DamagedRunError` if the file is missing or has changed."""
        if not self.is_intact(name):
            raise DamagedRunError(
                f"{shown(self.path / name)} is missing, or has changed "
                "since it was committed. Restore it from a copy of the run."
            )
        return self.path / name

    def has_folder(self, name: str) -> bool:
        """Whether the manifest lists files in this subfolder, even if `prune` has deleted them since."""
        return any(file.startswith(f"{name}/") for file in self.manifest.files)

    def folder(self, name: str) -> Path:
        """Return a subfolder's path, after checking each of its files against the manifest."""
        for file in self.manifest.files:
            if file.startswith(f"{name}/"):
                self.file(file)
        return self.path / name

    def _open(self, name: str) -> "pq.ParquetFile":
        import pyarrow.parquet as pq  # `status` reads no table, and starts faster without it.

        return pq.ParquetFile(self.file(f"{name}.parquet"))

    def table(self, name: str, columns: Sequence[str] | None = None) -> "pa.Table":
        """Read a table as Arrow. With `columns`, read only those."""
        return self._open(name).read(columns)

    def rows(self, name: str, columns: Sequence[str] | None = None) -> list[Row]:
        """Read a table as a list of dicts. With `columns`, read only those."""
        return self.table(name, columns).to_pylist()

    def stream(self, name: str) -> Iterator[Row]:
        """Yield a table's rows, keeping only a few of them in memory at a time."""
        file = self._open(name)
        # Arrow keeps what it has read in memory if it is asked for all row groups at once.
        for group in range(file.num_row_groups):
            for batch in file.iter_batches(STREAMED_ROWS, [group]):
                yield from batch.to_pylist()


class Draft:
    """The folder a stage writes into. Nothing in it counts until the run commits it."""

    def __init__(self, path: Path, stage: str) -> None:
        self.path = path
        self.stage = stage
        self._rows: dict[str, int] = {}

    def _as_table(
        self, name: str, rows: Sequence[Mapping[str, Any]], numbers: Sequence[str] = ()
    ) -> "pa.Table":
        import pyarrow as pa

        from .schemas import SCHEMAS

        schema = pa.schema([*SCHEMAS[self.stage][name], *((column, pa.float64()) for column in numbers)])
        return pa.table({field.name: [row[field.name] for row in rows] for field in schema}, schema=schema)

    def write_table(self, name: str, rows: Sequence[Mapping[str, Any]], numbers: Sequence[str] = ()) -> None:
        """Write `rows` in the table's schema, followed by the float columns named in `numbers`."""
        self.write_arrow(name, self._as_table(name, rows, numbers))

    def write_columns(self, name: str, *columns: Sequence[Any]) -> None:
        """Write a table from its columns, in the catalog's order."""
        names = STAGES[self.stage].tables[name]
        self.write_table(name, [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)])

    def stream_table(self, name: str, rows: Iterable[Mapping[str, Any]]) -> None:
        """Write a table of any length, a few rows at a time."""
        import pyarrow.parquet as pq

        file, waiting = f"{name}.parquet", iter(rows)
        part, self._rows[file] = self._as_table(name, [*islice(waiting, STREAMED_ROWS)]), 0
        with pq.ParquetWriter(self.path / file, part.schema, compression="zstd") as writer:
            while True:
                writer.write_table(part)
                self._rows[file] += part.num_rows
                if not (part := self._as_table(name, [*islice(waiting, STREAMED_ROWS)])).num_rows:
                    return

    def write_arrow(self, name: str, table: "pa.Table") -> None:
        """Write an Arrow table as it is, without applying the catalog's schema."""
        import pyarrow.parquet as pq

        pq.write_table(table, self.path / f"{name}.parquet", compression="zstd", row_group_size=2**16)
        self._rows[f"{name}.parquet"] = table.num_rows

    def copy_table(self, artifact: Artifact, name: str) -> None:
        """Take a table over from an artifact, byte for byte."""
        file = f"{name}.parquet"
        shutil.copyfile(artifact.file(file), self.path / file)
        self._rows[file] = artifact.manifest.files[file].rows or 0

    def files(self) -> dict[str, FileRecord]:
        """Return the hash, size and row count of every file written so far, by relative path."""
        paths = {path.relative_to(self.path).as_posix(): path for path in sorted(self.path.rglob("*"))}
        return {
            name: FileRecord(sha256=hash_file(path), bytes=path.stat().st_size, rows=self._rows.get(name))
            for name, path in paths.items()
            if path.is_file()
        }
