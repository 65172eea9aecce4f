"""A committed stage output, and the draft that becomes one."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .address import Address
from .catalog import STAGES
from .errors import DamagedRunError
from .files import hash_file
from .manifest import FileRecord, Link, Manifest

if TYPE_CHECKING:
    import pyarrow as pa
    import pyarrow.parquet as pq

MANIFEST = "manifest.json"
PRUNED = "PRUNED"  # Marks a checkpoint whose weights and optimizer state have been deleted.
LOST = "LOST"  # Lists a checkpoint's files that were damaged, and could be rebuilt only up to rounding.
STREAMED_ROWS = 1024
Row = dict[str, Any]


class Artifact:
    """A small handle on an immutable folder. Every read is checked against the manifest.

    Not a dataclass: Prefect would walk through one, and draws its edges by object identity.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest = Manifest.read(path / MANIFEST)
        self.address = Address.parse(self.manifest.address)
        self.id = self.manifest.id
        self.summary = self.manifest.summary
        self._checked: dict[str, tuple[int, int]] = {}  # File -> its size and time when it was hashed.

    def __repr__(self) -> str:
        return f"Artifact({self.address})"

    @property
    def link(self) -> Link:
        return Link(address=str(self.address), id=self.id)

    @property
    def is_pruned(self) -> bool:
        return self.address.facts.is_checkpoint and (self.path / PRUNED).exists()

    @property
    def lost_files(self) -> list[str]:
        """Of a round's checkpoint. The one at the round's last step then stands in for it."""
        has_lost = self.address.facts.is_checkpoint and (self.path / LOST).exists()
        return (self.path / LOST).read_text().splitlines() if has_lost else []

    @property
    def table_names(self) -> list[str]:
        return [name.removesuffix(".parquet") for name in self.manifest.files if name.endswith(".parquet")]

    def is_intact(self, name: str) -> bool:
        """Whether a file is as it was committed. It is hashed again only if it has been written to."""
        if not (path := self.path / name).is_file():
            return False
        state = path.stat().st_size, path.stat().st_ctime_ns
        if self._checked.get(name) != state and hash_file(path) != self.manifest.files[name].sha256:
            return False
        self._checked[name] = state
        return True

    def file(self, name: str) -> Path:
        if not self.is_intact(name):
            raise DamagedRunError(
                f"{self.path / name} is missing, or has changed since it was committed. "
                "Restore it from a copy of the run."
            )
        return self.path / name

    def has_folder(self, name: str) -> bool:
        return not self.is_pruned and any(file.startswith(f"{name}/") for file in self.manifest.files)

    def folder(self, name: str) -> Path:
        for file in self.manifest.files:
            if file.startswith(f"{name}/"):
                self.file(file)
        return self.path / name

    def _open(self, name: str) -> "pq.ParquetFile":
        import pyarrow.parquet as pq  # `status` reads no table, and starts faster without it.

        return pq.ParquetFile(self.file(f"{name}.parquet"))

    def table(self, name: str, columns: Sequence[str] | None = None) -> "pa.Table":
        return self._open(name).read(columns)

    def rows(self, name: str, columns: Sequence[str] | None = None) -> list[Row]:
        return self.table(name, columns).to_pylist()

    def stream(self, name: str) -> Iterator[Row]:
        """A table's rows, of which only a few are in memory at a time."""
        file = self._open(name)
        for group in range(
            file.num_row_groups
        ):  # Asked for all groups at once, Arrow keeps what it has read.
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
        import pyarrow.parquet as pq

        pq.write_table(table, self.path / f"{name}.parquet", compression="zstd", row_group_size=2**16)
        self._rows[f"{name}.parquet"] = table.num_rows

    def files(self) -> dict[str, FileRecord]:
        paths = {path.relative_to(self.path).as_posix(): path for path in sorted(self.path.rglob("*"))}
        return {
            name: FileRecord(sha256=hash_file(path), bytes=path.stat().st_size, rows=self._rows.get(name))
            for name, path in paths.items()
            if path.is_file()
        }
