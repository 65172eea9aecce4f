"""The main JSON documents of a run folder: `run.json` and each artifact's `manifest.json`."""

import json
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, Field

from .errors import DamagedRunError, UserError, first_line
from .files import hash_value

FORMAT_VERSION = 1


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

    def write(self, path: Path) -> None:
        """Write the document with a checksum of its content. The write is not atomic."""
        content = json.loads(self.model_dump_json())
        content["checksum"] = hash_value(content)
        path.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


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


def flatten(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each leaf of a JSON value with its dotted key. An empty list or dict counts as a leaf."""
    if not value or not isinstance(value, dict | list):
        yield key, value
        return
    for name, inner in value.items() if isinstance(value, dict) else enumerate(value):
        yield from flatten(inner, f"{key}.{name}" if key else str(name))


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


class Event(BaseModel):
    """Something that happened to the run outside any stage."""

    at: datetime = Field(default_factory=now)
    kind: Literal[
        "settings_changed",
        "function_changed",
        "superseded",
        "pruned",
        "inexact_replay",
        "checkpoint_rebuilt",
        "reward_hacking",
        "worker_lost",
        "labels_imported",
    ]
    details: dict[str, Any]


class Parent(BaseModel):
    """The run from which a fork reads every artifact before `at`."""

    path: str
    relative_path: str  # The path from the fork, which still holds if the two are moved together.
    created_at: datetime  # This tells the parent apart from a later run in the same folder.
    # How many superseded attempts it had at the fork. Later ones may hold what the fork was made from.
    attempts: int
    at: str


class RunRecord(Document):
    """A run's `run.json`: its config, its planned rounds, its parent, how it ended, and its events."""

    created_at: datetime = Field(default_factory=now)
    config: dict[str, Any]
    rounds: int  # The target: the config's, or more after `advance`.
    parent: Parent | None = None
    is_rerun: bool = False  # A fork that stops after its first stage.
    advancing: tuple[int, int] | None = None  # An unfinished `advance`: the rounds added, and the target.
    round_ends_with: str  # The stage whose commit completes a round.
    functions: dict[str, str] = {}  # Setting of a user's function -> name@sha256 when last used.
    outcome: Literal["finished", "failed", "waiting"] | None = None
    error: str | None = None
    events: list[Event] = []
