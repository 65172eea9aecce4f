"""The main JSON documents of a run folder: `run.json` and each artifact's `manifest.json`."""

import json
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, Field

from .address import Address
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
        "steered",
        "detached",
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

    @property
    def is_copied(self) -> bool:
        """Whether the fork has been detached, and so holds its own copy of what they shared."""
        return self.relative_path == COPIED_PARENT


# What is made again before a phase's first round: the pinned prompts, the pinned classifiers and reward
# model, the trained reward model, and the labelled examples that it learns from.
Renewal = Literal["prompts", "scoring_models", "reward_model", "examples"]


class Phase(BaseModel):
    """A series of rounds with the same config. A change of settings between two rounds begins a new one."""

    config: dict[str, Any]
    round_ends_with: str  # The stage whose commit completes a round.
    first_round: int = 0
    renews: list[Renewal] = []


class RunRecord(Phase, Document):
    """A run's `run.json`: its newest phase, the earlier ones, its plan, its parent, and its events."""

    created_at: datetime = Field(default_factory=now)
    earlier_phases: list[Phase] = []
    rounds: int  # The target: the config's, or more after `advance`.
    parent: Parent | None = None
    is_rerun: bool = False  # A fork that stops after its first stage.
    evaluates: str | None = None  # If it holds the work of `evaluate`: a hash of what is evaluated, and how.
    advancing: tuple[int, int] | None = None  # An unfinished `advance`: the rounds added, and the target.
    functions: dict[str, str] = {}  # Setting of a user's function -> name@sha256 when last used.
    outcome: Literal["finished", "failed", "waiting"] | None = None
    error: str | None = None
    events: list[Event] = []

    @property
    def is_evaluation(self) -> bool:
        """Whether it holds the work of `evaluate`. Such a run is never trained."""
        return self.evaluates is not None

    @property
    def phases(self) -> list[Phase]:
        """Every phase, oldest first."""
        return [*self.earlier_phases, Phase(**{name: getattr(self, name) for name in Phase.model_fields})]

    def phase_of(self, round: int) -> Phase:
        """Return the phase that a round belongs to."""
        return next(phase for phase in (self, *self.earlier_phases[::-1]) if phase.first_round <= round)

    def steps_in(self, rounds: int) -> int:
        """Return how many steps there are in the first `rounds` rounds."""
        steps = 0
        for phase in (self, *self.earlier_phases[::-1]):
            own = max(0, rounds + 1 - max(1, phase.first_round))
            steps, rounds = steps + own * phase.config["steps_per_round"], rounds - own
        return steps

    def steps_done(self, address: Address) -> int:
        """Return how many steps of the whole run are complete once this step, or this round, is."""
        if address.step is None:
            return self.steps_in(address.round)
        return self.steps_in(address.round - 1) + address.step

    def ends_round(self, address: Address) -> bool:
        """Say whether the commit of this stage completes its round."""
        return address.step is None and address.stage == self.phase_of(address.round).round_ends_with


def phase_fields(phases: Sequence[Phase]) -> dict[str, Any]:
    """Return the fields of a `RunRecord` that has these phases."""
    return dict(phases[-1]) | {"earlier_phases": list(phases[:-1])}
