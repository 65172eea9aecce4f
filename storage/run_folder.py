"""A run folder. Anyone may read it; only the holder of its lock changes it, one rename at a time."""

import math
import os
import shutil
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from .address import Address
from .artifact import Artifact, Draft
from .buckets.locations import BucketPath
from .buckets.mirror import BucketMirror
from .errors import DamagedRunError, UserError, explain_full_disk
from .files import flush, move
from .manifest import MANIFEST, RECORD, STAGING, Document, Manifest
from .mirror import Mirror
from .record import Event, Parent, RunRecord

SUPERSEDED = "superseded"


class Inheritance(NamedTuple):
    """What a fork shares with its parent: every artifact before the address `at`."""

    parent: "RunFolder"
    at: Address  # The first address that is the fork's own.
    attempts: int  # How many superseded attempts the parent had when the fork was made.


class RunFolder:
    """The folder of one run: it finds, commits and removes artifacts.

    In a fork, addresses before the fork point are looked up in the parent. Call the methods that write only
    inside `locked`. For a run in a bucket, `path` is its copy in the cache. As text, it is the run's
    location.
    """

    def __init__(self, path: str | Path, mirror: Mirror | None = None) -> None:
        local = Path(os.path.expanduser(path)).absolute()  # noqa: PTH111 (Path's raises on ~nobody)
        self.bucket = BucketPath.parse(path) or BucketPath.of_run_file(local)
        self.path = self.bucket.cached("runs") if self.bucket else local
        self.mirror = mirror or (BucketMirror(self.bucket) if self.bucket else Mirror(local))
        self._amending = threading.Lock()

    def __str__(self) -> str:
        return str(self.bucket or self.path)

    def exists(self) -> bool:
        """Whether the folder holds a run, that is, whether it has a `run.json`."""
        self.mirror.refresh()
        return os.path.isfile(self.path / RECORD)  # noqa: PTH113 (Path's raises on a long name)

    def record(self) -> RunRecord:
        """Read `run.json` from disk. Raise `UserError` if the folder holds no run."""
        if not self.exists():
            raise UserError(
                f"{self} is not a run folder: it has no {RECORD}. "
                "Give the folder that `grpo-flow train` wrote to."
            )
        return RunRecord.read(self.path / RECORD)

    def rounds_done(self) -> int:
        """Return the number of the last round that is complete, or 0 if there is none."""
        record = self.record()
        stages = {phase.round_ends_with for phase in record.phases}
        ends = (address for stage in stages for address in self.addresses(stage))
        return max((address.round for address in ends if record.ends_round(address)), default=0)

    def attempts(self) -> list[Path]:
        """Return the folders into which `supersede` has moved artifacts, oldest first."""
        return sorted(self.path.glob(f"{SUPERSEDED}/attempt-*"))

    def as_parent_of(self, fork: "RunFolder", at: Address) -> Parent:
        """Return the record by which a fork that begins at `at` finds this run again."""
        is_alike = bool(self.bucket) == bool(fork.bucket)  # Otherwise a relative path leads into some cache.
        return Parent(
            path=str(self.bucket or self.path.resolve()),
            relative_path=os.path.relpath(self.path.resolve(), fork.path.resolve()) if is_alike else ".",
            created_at=self.record().created_at,
            attempts=len(self.attempts()),
            at=str(at),
        )

    @cached_property
    def inheritance(self) -> Inheritance | None:
        """The parent run and the fork point, or None if this run is not a fork.

        The parent is looked for at its relative path, and then at its absolute one. If it is at neither, this
        raises `DamagedRunError`.
        """
        record = self.record() if self.exists() else None
        if record is None or record.parent is None:
            return None
        beside = self.path / record.parent.relative_path
        for path in (os.path.realpath(beside), *([] if record.parent.is_copied else [record.parent.path])):
            parent = RunFolder(path, self.mirror if record.parent.is_copied else None)
            is_other = parent.exists() and not parent.path.samefile(self.path)
            if is_other and parent.record().created_at == record.parent.created_at:
                return Inheritance(parent, Address.parse(record.parent.at), record.parent.attempts)
        raise DamagedRunError(
            f"{self} was forked from {record.parent.path}, which is gone or is another run now. "
            + (
                "Put it back."
                if beside == self.path
                else f"Put it back, or at {RunFolder(os.path.normpath(beside))}."
            )
        )

    def inherits(self, address: Address) -> bool:
        """Whether this run is a fork that reads the address from its parent."""
        return self.inheritance is not None and address.order < self.inheritance.at.order

    def owner_of(self, address: Address) -> "RunFolder":
        """Return the run that made the artifact at an address: this one, or one that it was forked from."""
        return (
            self.inheritance.parent.owner_of(address) if self.inheritance and self.inherits(address) else self
        )

    def inexact_replays(self) -> Iterator[tuple[Address, Address]]:
        """Yield each time that this run or a parent went on from weights rebuilt only up to rounding.

        Each pair has the first update that could not be re-applied exactly, and the stage that used those
        weights.
        """
        for event in self.record().events:
            if event.kind == "inexact_replay":
                # An event without `at` is from the start of a fork.
                at = event.details.get("at") or (self.inheritance and str(self.inheritance.at))
                yield Address.parse(event.details["first"]), Address.parse(at or event.details["first"])
        if self.inheritance:
            yield from (pair for pair in self.inheritance.parent.inexact_replays() if self.inherits(pair[0]))

    def _places(self, after_attempt: int | None = None) -> list[Path]:
        """Return the folders that hold this run's own artifacts.

        With `after_attempt`, they include all but that many of the first superseded attempts. A fork thus
        still finds the artifacts that its parent has superseded since.
        """
        return [*(() if after_attempt is None else self.attempts()[after_attempt:]), self.path]

    def locate(self, address: Address, after_attempt: int | None = None) -> Path | None:
        """Return the artifact's folder, here or in a run that this one was forked from, or else None."""
        if self.inheritance and self.inherits(address):
            return self.inheritance.parent.locate(address, self.inheritance.attempts)
        paths = (place / str(address) for place in self._places(after_attempt))
        return next((path for path in paths if path.is_dir()), None)

    def find(self, address: Address) -> Artifact | None:
        """Return the artifact at an address, or None if none is committed there."""
        path = self.locate(address)
        try:
            return Artifact(path) if path else None
        except DamagedRunError:
            # Nothing is made from a checkpoint in mid-round, so an unreadable one counts as absent.
            if path and path.is_dir() and not address.is_step_checkpoint:
                raise
            return None  # It is also absent if the writer removed it while we were reading.

    def require(self, address: Address) -> Artifact:
        """Return the artifact at an address. Raise `UserError` if none is committed there."""
        if artifact := self.find(address):
            return artifact
        last = "".join(f" Its last stage is {newest}." for newest in self.addresses()[-1:])
        raise UserError(f"{self} has no committed {address}.{last}")

    def input_of(self, artifact: Artifact, name: str) -> Artifact:
        """Return an artifact's input `name`. Raise `DamagedRunError` if it is missing or was replaced."""
        link = artifact.manifest.inputs[name]
        found = self.find(Address.parse(link.address))
        if found is None or found.id != link.id:
            raise DamagedRunError(
                f"{artifact.address} was made from {link.address}, which is missing or has been replaced. "
                f"Restore it in {self} from a copy of the run."
            )
        return found

    def addresses(self, pattern: str = "*", after_attempt: int | None = None) -> list[Address]:
        """Return the committed addresses whose stage matches a glob, inherited ones too, in run order."""
        names = {
            path.relative_to(place).as_posix()
            for place in self._places(after_attempt)
            for level in ("round-*", "round-*/step-*")
            for path in place.glob(f"{level}/{pattern}/")
        }
        found = {Address.parse(name) for name in names if Address.is_valid(name)}
        if self.inheritance:
            found |= set(
                filter(self.inherits, self.inheritance.parent.addresses(pattern, self.inheritance.attempts))
            )
        return sorted(found, key=lambda address: address.order)

    def artifacts(self, pattern: str = "*") -> list[Artifact]:
        """Return the committed artifacts whose stage matches a glob, inherited ones too, in run order."""
        return [artifact for address in self.addresses(pattern) if (artifact := self.find(address))]

    def newest(self, stage: str, round: float = math.inf) -> Artifact | None:
        """Return a stage's last artifact up to the end of a round, or None if it has none."""
        addresses = [address for address in self.addresses(stage) if address.round <= round]
        return self.find(addresses[-1]) if addresses else None

    def check_lineage(self, before: Address | None = None) -> None:
        """Raise `DamagedRunError` if the input of any artifact is missing or was replaced.

        If the run went on, it would fill the gap with a different artifact. With `before`, only the artifacts
        before that address are checked.
        """
        addresses = [each for each in self.addresses() if before is None or each.order < before.order]
        artifacts = list(filter(None, map(self.find, addresses)))
        ids = {str(artifact.address): artifact.id for artifact in artifacts}
        for artifact in artifacts:
            for name, link in artifact.manifest.inputs.items():
                if ids.get(link.address) != link.id:
                    self.input_of(artifact, name)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Become the run's only writer, creating the folder if need be."""
        with self.mirror.writing(), explain_full_disk(self.path):
            shutil.rmtree(self.path / STAGING, ignore_errors=True)  # A killed writer may have left drafts.
            yield

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """Yield an empty folder on the run's disk, which is deleted afterwards."""
        self.mirror.require_writer()
        path = self.path / STAGING / uuid.uuid4().hex
        try:
            with explain_full_disk(self.path):
                path.mkdir(parents=True)
                yield path
        finally:
            shutil.rmtree(path, ignore_errors=True)

    def write_document(self, name: str, document: Document) -> None:
        """Write or replace a JSON file of the run atomically."""
        with self.scratch() as scratch:
            document.write(scratch / "new")
            flush(scratch / "new")
            self.put(scratch / "new", self.path / name)

    def put(self, source: Path, target: Path) -> None:
        """Move a finished file or artifact into its place in the run."""
        self.mirror.require_writer()
        move(source, target)
        self.mirror.written(target)

    def copy_in(self, source: Path, target: Path) -> None:
        """Copy a file or an artifact into the run. A kill leaves the copy whole or absent."""
        with self.scratch() as scratch:
            (shutil.copytree if source.is_dir() else shutil.copy)(source, scratch / "copy")
            for path in scratch.rglob("*"):
                flush(path)
            self.put(scratch / "copy", target)

    def delete(self, path: Path) -> None:
        """Delete one of the run's files, if it exists."""
        if self.mirror.holds([path]):
            path.unlink(missing_ok=True)
            self.mirror.deleted(path)

    def write_record(self, record: RunRecord) -> None:
        """Replace `run.json` atomically."""
        is_same_parent = self.exists() and self.record().parent == record.parent
        self.write_document(RECORD, record)
        if not is_same_parent:
            self.__dict__.pop("inheritance", None)

    def amend_record(self, *events: Event, **fields: Any) -> None:
        """Append events to `run.json` and set its fields. Nothing is written if nothing changes."""
        with self._amending:
            record = self.record()
            amended = record.model_copy(update={**fields, "events": [*record.events, *events]})
            if amended != record:
                self.write_record(amended)

    @contextmanager
    def draft(self, address: Address) -> Iterator[Draft]:
        """Yield an empty draft for a stage to write into. It is deleted unless the block commits it."""
        with self.scratch() as scratch:
            yield Draft(scratch, address.stage)

    def commit(self, draft: Draft, manifest: Manifest) -> Artifact:
        """Add the manifest to a draft, flush it to disk, and rename it to its address in one step."""
        manifest.write(draft.path / MANIFEST)
        for path in [*draft.path.rglob("*"), draft.path]:
            if path.is_file():
                shutil.copymode(draft.path / MANIFEST, path)  # safetensors ignores the umask.
            flush(path)
        self.put(draft.path, self.path / manifest.address)  # This fails if the address is already taken.
        return Artifact(self.path / manifest.address)

    def remove(self, address: Address) -> None:
        """Delete an artifact that nothing links to. A kill leaves it whole or gone."""
        with self.scratch() as scratch:
            (self.path / str(address)).rename(scratch / "removed")
        if address.is_step_checkpoint:
            self.mirror.outdated(self.path / str(address))
        else:
            self.mirror.deleted(self.path / str(address))
            self.mirror.wait()  # Another artifact may take its address.
