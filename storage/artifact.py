"""A committed stage output, and the draft that becomes one."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from grpo_flow.storage.address import Address
from grpo_flow.storage.errors import DamagedRunError
from grpo_flow.storage.files import hash_file
from grpo_flow.storage.manifest import FileRecord, Link, Manifest

if TYPE_CHECKING:
    import pyarrow as pa

MANIFEST = "manifest.json"
PRUNED = "PRUNED"  # Marks a checkpoint whose weights and optimizer state have been deleted.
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

    def __repr__(self) -> str:
        return f"Artifact({self.address})"

    @property
    def link(self) -> Link:
        return Link(address=str(self.address), id=self.id)

    @property
    def is_pruned(self) -> bool:
        return self.address.stage == "checkpoint" and (self.path / PRUNED).exists()

    @property
    def table_names(self) -> list[str]:
        return [name.removesuffix(".parquet") for name in self.manifest.files if name.endswith(".parquet")]

    def file(self, name: str) -> Path:
        path = self.path / name
        if not path.is_file() or hash_file(path) != self.manifest.files[name].sha256:
            raise DamagedRunError(
                f"{path} is missing, or has changed since it was committed. "
                "Restore it from a copy of the run."
            )
        return path

    def has_folder(self, name: str) -> bool:
        return not self.is_pruned and any(file.startswith(f"{name}/") for file in self.manifest.files)

    def folder(self, name: str) -> Path:
        for file in self.manifest.files:
            if file.startswith(f"{name}/"):
                self.file(file)
        return self.path / name

    def table(self, name: str) -> "pa.Table":
        import pyarrow.parquet as pq  # `status` reads no table, and starts faster without it.

        return pq.ParquetFile(self.file(f"{name}.parquet")).read()

    def rows(self, name: str) -> list[Row]:
        return self.table(name).to_pylist()


class Draft:
    """The folder a stage writes into. Nothing in it counts until the run commits it."""

    def __init__(self, path: Path, stage: str) -> None:
        self.path = path
        self._stage = stage
        self._rows: dict[str, int] = {}

    def write_table(self, name: str, rows: Sequence[Mapping[str, Any]], numbers: Sequence[str] = ()) -> None:
        """Write `rows` in the table's schema, followed by the float columns named in `numbers`."""
        import pyarrow as pa

        from grpo_flow.storage.schemas import SCHEMAS

        schema = pa.schema([*SCHEMAS[self._stage][name], *((column, pa.float64()) for column in numbers)])
        self.write_arrow(
            name, pa.table({field.name: [row[field.name] for row in rows] for field in schema}, schema=schema)
        )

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
