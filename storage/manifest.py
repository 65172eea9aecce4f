"""The two JSON documents of a run folder: `run.json` and each artifact's `manifest.json`."""

import json
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, Field

from grpo_flow.storage.errors import DamagedRunError, UserError, first_line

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
        path.write_text(self.model_dump_json(indent=2) + "\n", encoding="utf-8")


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
    runtime: dict[str, Any]  # How it was computed. Recorded, but free to change on resume.
    seed: int
    files: dict[str, FileRecord]
    summary: dict[str, Any]
    versions: dict[str, str]
    started_at: datetime
    finished_at: datetime


class Event(BaseModel):
    """Something that happened to the run outside any stage."""

    at: datetime = Field(default_factory=now)
    kind: Literal["settings_changed", "function_changed", "superseded"]
    details: dict[str, Any]


class RunRecord(Document):
    created_at: datetime = Field(default_factory=now)
    config: dict[str, Any]
    rounds: int  # The target: the config's, or more after `advance`.
    advancing: tuple[int, int] | None = None  # An unfinished `advance`: by how many rounds, and to which.
    round_ends_with: str  # The stage whose commit completes a round.
    functions: dict[str, str] = {}  # Setting of a user's function -> name@sha256 when last used.
    outcome: Literal["finished", "failed"] | None = None
    error: str | None = None
    events: list[Event] = []
