"""Checking that a run folder is what its manifests say: every hash, schema and lineage link."""

from collections.abc import Iterator
from pathlib import Path

from pydantic import BaseModel, computed_field

from .address import Address
from .artifact import Artifact
from .errors import BucketDownError, DamagedRunError, GrpoFlowError, first_line
from .journal import Journal
from .labelling import IMPORTS, stored_imports
from .manifest import LOST, MANIFEST, PRUNED, RECORD, fingerprint_of, has_its_checksum, id_of
from .record import RunRecord
from .run_folder import RunFolder
from .verdicts import verdict_files


class Finding(BaseModel):
    """Something that the audit found, with the address of the artifact (or `run.json`) that it concerns."""

    address: str
    message: str
    parent: str | None = None  # For a fork: the other run in whose folder the artifact lies.


class Audit(BaseModel):
    """The result of auditing a run: what was checked, and what is broken."""

    run: str
    artifacts: int = 0
    recomputed: int = 0
    broken: list[Finding] = []  # In the order of the run.
    dependents: list[str] = []  # The artifacts that were made from the first broken one.
    not_reproducible_here: list[Finding] = []  # These differ only by rounding, as on other hardware.
    notes: list[str] = []  # What was not recomputed, and why.

    @computed_field  # type: ignore[prop-decorator]
    @property
    def sound(self) -> bool:
        """Whether nothing is broken. Differences that come only from rounding do not count."""
        return not self.broken


def _table_problems(artifact: Artifact, name: str) -> Iterator[str]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    from .schemas import SCHEMAS

    try:
        file = pq.ParquetFile(artifact.path / name)
    except (pa.ArrowException, OSError) as error:
        yield f"{name} is not Parquet ({first_line(error)})"
        return
    if file.metadata.num_rows != (rows := artifact.manifest.files[name].rows):
        yield f"{name} has {file.metadata.num_rows} rows, and its manifest says {rows}"
    types = dict(zip(file.schema_arrow.names, file.schema_arrow.types, strict=True))
    for field in SCHEMAS[artifact.address.stage].get(name.removesuffix(".parquet"), ()):
        if types.get(field.name) != field.type:
            yield f"{name} has no column {field.name} of type {field.type}"


def _may_lack(folder: RunFolder, artifact: Artifact, name: str) -> bool:
    """Whether a file that the manifest lists may be absent.

    A table never may. A pruned artifact's files may if there is a later one, since `prune` keeps the newest.
    A file that is listed as lost may if a step's checkpoint can be used in its place.
    """
    if name.endswith(".parquet"):
        return False
    if artifact.is_pruned:
        newest = folder.addresses(artifact.address.stage)[-1]
        return folder.inherits(artifact.address) or newest.order > artifact.address.order
    return name in artifact.lost_files and any(artifact.path.parent.glob("step-*/checkpoint"))


def _file_problems(folder: RunFolder, artifact: Artifact) -> Iterator[str]:
    listed = artifact.manifest.files
    for name in listed:
        if artifact.is_intact(name):
            yield from _table_problems(artifact, name) if name.endswith(".parquet") else ()
        elif (artifact.path / name).is_file():
            yield f"{name} has changed since it was committed"
        elif not _may_lack(folder, artifact, name):
            yield f"{name} is missing"
    for path in sorted(artifact.path.rglob("*")):
        name = path.relative_to(artifact.path).as_posix()
        # A model loader would read an added file. The hidden files that file browsers add do no harm.
        if path.is_file() and name not in (*listed, MANIFEST, PRUNED, LOST) and not path.name.startswith("."):
            yield f"{name} is not in the manifest"


def _manifest_problems(artifact: Artifact, address: Address) -> Iterator[str]:
    manifest = artifact.manifest
    fingerprint = fingerprint_of(
        manifest.stage_version, manifest.inputs, manifest.settings, manifest.locations, manifest.seed
    )
    if artifact.address != address:
        yield f"it holds the artifact of {artifact.address}"
    elif fingerprint != manifest.fingerprint:
        yield "its settings, seed or inputs are not those that its fingerprint was made from"
    elif id_of(fingerprint, manifest.files) != manifest.id:
        yield "its files' hashes are not those that its id was made from"
    elif not has_its_checksum(artifact.path / MANIFEST):
        yield f"{MANIFEST} has changed since it was committed"


def _missing_round_ends(record: RunRecord, addresses: list[Address]) -> Iterator[Address]:
    """Yield the address of each round's last stage that should exist and does not.

    No artifact links to the last stage of a round, so the check of links would not notice its absence.
    """
    expected: list[Address] = []
    if record.is_rerun and record.parent:
        expected = [Address.parse(record.parent.at)] if record.outcome == "finished" else []
    elif not record.is_evaluation:
        begun = addresses[-1].round if addresses else 0
        first = Address.parse(record.parent.at).round if record.parent else 0
        stop = record.rounds + 1 if record.outcome == "finished" else begun
        ends = (Address(round, None, record.phase_of(round).round_ends_with) for round in range(first, stop))
        expected = [end for end in ends if end.round or end.facts.is_evaluation]
    return (address for address in expected if address not in addresses)


def _label_findings(folder: RunFolder) -> Iterator[Finding]:
    """Check the stored verdicts and imports against their checksums."""
    for path in verdict_files(folder):
        if lines := Journal(path).damaged_lines():
            message = f"{len(lines)} line(s) have changed, from line {lines[0]} on"
            yield Finding(address=path.name, message=message)
    try:
        list(stored_imports(folder))
    except DamagedRunError as error:
        yield Finding(address=IMPORTS, message=str(error).removesuffix("."))


def add_findings(audit: Audit, artifacts: list[Artifact], problems: list[tuple[Address, str]]) -> None:
    """Record the problems in the audit, and list the artifacts that depend on the first broken one."""
    problems = sorted(dict.fromkeys(problems), key=lambda problem: problem[0].order)
    folder = RunFolder(audit.run)
    for address, message in problems:
        owner = folder.owner_of(address)
        parent = None if owner.path.is_relative_to(folder.path.resolve()) or owner is folder else str(owner)
        audit.broken.append(Finding(address=str(address), message=message, parent=parent))
    tainted = {str(address) for address, _ in problems[:1]}
    for artifact in artifacts:
        if any(link.address in tainted for link in artifact.manifest.inputs.values()):
            tainted.add(str(artifact.address))
            audit.dependents.append(str(artifact.address))


def check_files(run: str | Path) -> Audit:
    """Check every hash, schema and lineage link of a run.

    It only reads, so it is safe on a run that is training and on a folder from someone else.
    """
    folder = RunFolder(run)
    audit = Audit(run=str(folder))
    try:
        record, addresses = folder.record(), folder.addresses()
    except DamagedRunError as error:
        return audit.model_copy(update={"broken": [Finding(address=RECORD, message=str(error))]})
    if not has_its_checksum(folder.path / RECORD):
        audit.broken.append(
            Finding(address=RECORD, message="it was changed by something other than grpo-flow")
        )
    folder.mirror.fetch_everything()
    audit.broken += _label_findings(folder)
    problems = [(address, "it is missing") for address in _missing_round_ends(record, addresses)]
    artifacts: dict[str, Artifact] = {}
    for address in addresses:
        forged: list[str] = []
        artifact: Artifact | None
        try:
            if (path := folder.locate(address)) is None:
                continue
            artifact = Artifact(path)
            forged = list(_manifest_problems(artifact, address))
            found = forged or list(_file_problems(folder, artifact))
        except BucketDownError:
            raise  # That says nothing about the run.
        except (GrpoFlowError, OSError) as error:
            found, artifact = [str(error).removesuffix(".")], None
        if folder.locate(address) is None:
            continue  # It was a checkpoint, and the running trainer has just deleted it.
        problems += [(address, message) for message in found]
        if artifact is None or forged:  # Its links cannot be trusted, and would blame sound artifacts.
            continue
        artifacts[str(address)] = artifact
        for link in artifact.manifest.inputs.values():
            if not Address.is_valid(link.address):
                problems.append((address, f"its input {link.address!r} is not an address"))
            elif link.address in artifacts and artifacts[link.address].id != link.id:
                problems.append((Address.parse(link.address), f"it is not what {address} was made from"))
            elif folder.locate(Address.parse(link.address)) is None:
                problems.append((Address.parse(link.address), "it is missing"))
    audit.artifacts = len(addresses)
    add_findings(audit, list(artifacts.values()), problems)
    return audit
