"""An artifact's `manifest.json`, and what all JSON documents of a run folder have in common."""

import json
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel

from .errors import DamagedRunError, UserError, first_line
from .files import hash_value

FORMAT_VERSION = 1
RECORD, MANIFEST = "run.json", "manifest.json"
PRUNED = "PRUNED"  # Marks an artifact whose weights and optimizer state have been deleted.
LOST = "LOST"  # Lists a checkpoint's files that were damaged, and could be rebuilt only up to rounding.
STAGING = ".staging"
COPIED_PARENT = "parent"  # The folder in which a detached fork keeps what it shared with its parent.


def now() -> datetime:
    """Return the current time in UTC."""
    return datetime.now(UTC)


class Document(BaseModel):
    """A JSON file of a run folder, with a format version and a checksum."""

    format_version: int = FORMAT_VERSION

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read and validate the file. The checksum is left to `has_its_checksum`.

        Raises `DamagedRunError` if the file cannot be read, and `UserError` if its format is too new.
        """
        try:
            content = json.loads(path.read_bytes())
            if content["format_version"] > FORMAT_VERSION:
                raise UserError(
                    f"{path} has format version {content['format_version']}, and this grpo-flow reads up to "
                    f"{FORMAT_VERSION}. Upgrade grpo-flow."
                )
            return cls.model_validate(content)
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise DamagedRunError(
                f"{path} cannot be read ({first_line(error)}). Restore it from a copy of the run."
            ) from error

    def to_bytes(self) -> bytes:
        """Return the document as it is stored, with a checksum of its content."""
        content = json.loads(self.model_dump_json())
        content["checksum"] = hash_value(content)
        return f"{json.dumps(content, indent=2, ensure_ascii=False)}\n".encode()

    def write(self, path: Path) -> None:
        """Write the document. The write is not atomic."""
        path.write_bytes(self.to_bytes())


def has_its_checksum(path: Path) -> bool:
    """Whether a document, which must be readable, still matches its checksum.

    The checksum also covers the fields that no id covers, such as a summary.
    """
    content = json.loads(path.read_bytes())
    return content.pop("checksum", None) == hash_value(content)


class Link(BaseModel):
    """A reference to an input artifact: its address, and the id that it had when it was used."""

    address: str
    id: str


class FileRecord(BaseModel):
    """What a manifest records about one file of its artifact."""

    sha256: str
    bytes: int
    rows: int | None  # None for a file that is not a table.


class Manifest(Document):
    """An artifact's `manifest.json`: what the stage was given, what it wrote, and how it ran."""

    stage: str
    stage_version: int
    address: str
    id: str  # Hash of the fingerprint and the files: what later artifacts link to.
    fingerprint: str  # Hash of the stage version, input ids, settings and seed.
    inputs: dict[str, Link]
    settings: dict[str, Any]
    locations: list[str] = []  # The settings that the fingerprint leaves out: paths and limits.
    runtime: dict[str, Any]  # How it was computed. This is recorded, but may change on a resume.
    seed: int
    files: dict[str, FileRecord]
    summary: dict[str, Any]
    versions: dict[str, str]
    started_at: datetime
    finished_at: datetime

    @property
    def seconds(self) -> float:
        """The wall-clock time that the stage took."""
        return (self.finished_at - self.started_at).total_seconds()


def seconds_of(manifests: Iterable[Manifest]) -> float:
    """Return the time for which any of these stages was running. Where they overlap, it counts once."""
    total, end = 0.0, None
    for each in sorted(manifests, key=lambda manifest: manifest.started_at):
        start = max(each.started_at, end or each.started_at)
        end = max(start, each.finished_at)
        total += (end - start).total_seconds()
    return total


def flatten(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each leaf of a JSON value with its dotted key. An empty list or dict counts as a leaf."""
    if not value or not isinstance(value, dict | list):
        yield key, value
        return
    for name, inner in value.items() if isinstance(value, dict) else enumerate(value):
        yield from flatten(inner, f"{key}.{name}" if key else str(name))


def setting_differences(old: Any, new: Any, key: str = "") -> Iterator[tuple[str, tuple[Any, Any]]]:
    """Yield the dotted key of each setting that differs, with both values. A resized list counts as one."""
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        old, new = dict(enumerate(old)), dict(enumerate(new))
    if isinstance(old, dict) and isinstance(new, dict):
        for name in old | new:
            yield from setting_differences(old.get(name), new.get(name), f"{key}.{name}".lstrip("."))
    elif old != new:
        yield key, (old, new)


def fingerprint_of(
    stage_version: int, inputs: dict[str, Link], settings: dict[str, Any], locations: Sequence[str], seed: int
) -> str:
    """Hash what determines a stage's result: its version, input ids, settings and seed.

    The settings named in `locations` are left out, so that a moved file or a new limit changes nothing.
    """
    meaning = {key: value for key, value in flatten(settings) if key not in locations}
    return hash_value([stage_version, {name: link.id for name, link in inputs.items()}, meaning, seed])


def id_of(fingerprint: str, files: dict[str, FileRecord]) -> str:
    """Return an artifact's id: the hash of its fingerprint and of its files' names and hashes."""
    return hash_value([fingerprint, {name: file.sha256 for name, file in files.items()}])
