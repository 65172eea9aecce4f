"""The two JSON documents of a run folder: `run.json` and each artifact's `manifest.json`."""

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
    return datetime.now(UTC)


class Document(BaseModel):
    format_version: int = FORMAT_VERSION

    @classmethod
    def read(cls, path: Path) -> Self:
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
        content = json.loads(self.model_dump_json())
        content["checksum"] = hash_value(content)
        path.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def has_its_checksum(path: Path) -> bool:
    """Of a document that can be read. It covers what no id does, such as a summary."""
    content = json.loads(path.read_bytes())
    return content.pop("checksum", None) == hash_value(content)


class Link(BaseModel):
    address: str
    id: str


class FileRecord(BaseModel):
    sha256: str
    bytes: int
    rows: int | None  # None for a file that is not a table.


class Manifest(Document):
    stage: str
    stage_version: int
    address: str
    id: str  # Hash of the fingerprint and the files: what later artifacts link to.
    fingerprint: str  # Hash of the stage version, input ids, settings and seed.
    inputs: dict[str, Link]
    settings: dict[str, Any]
    locations: list[str] = []  # The settings that the fingerprint leaves out: paths and limits.
    runtime: dict[str, Any]  # How it was computed. Recorded, but free to change on resume.
    seed: int
    files: dict[str, FileRecord]
    summary: dict[str, Any]
    versions: dict[str, str]
    started_at: datetime
    finished_at: datetime

    @property
    def seconds(self) -> float:
        return (self.finished_at - self.started_at).total_seconds()


def flatten(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """The leaves of a JSON value, by dotted key."""
    if not value or not isinstance(value, dict | list):
        yield key, value
        return
    for name, inner in value.items() if isinstance(value, dict) else enumerate(value):
        yield from flatten(inner, f"{key}.{name}" if key else str(name))


def fingerprint_of(
    stage_version: int, inputs: dict[str, Link], settings: dict[str, Any], locations: Sequence[str], seed: int
) -> str:
    meaning = {key: value for key, value in flatten(settings) if key not in locations}
    return hash_value([stage_version, {name: link.id for name, link in inputs.items()}, meaning, seed])


def id_of(fingerprint: str, files: dict[str, FileRecord]) -> str:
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
    ]
    details: dict[str, Any]


class Parent(BaseModel):
    """The run from which a fork reads every artifact before `at`."""

    path: str
    relative_path: str  # From the fork, for when the two have moved together.
    created_at: datetime  # Tells the parent from a later run in its place.
    attempts: int  # How many superseded attempts it had. Later ones may hold what the fork was made from.
    at: str


class RunRecord(Document):
    created_at: datetime = Field(default_factory=now)
    config: dict[str, Any]
    rounds: int  # The target: the config's, or more after `advance`.
    parent: Parent | None = None
    is_rerun: bool = False  # A fork that stops after its first stage.
    advancing: tuple[int, int] | None = None  # An unfinished `advance`: by how many rounds, and to which.
    round_ends_with: str  # The stage whose commit completes a round.
    functions: dict[str, str] = {}  # Setting of a user's function -> name@sha256 when last used.
    outcome: Literal["finished", "failed"] | None = None
    error: str | None = None
    events: list[Event] = []
