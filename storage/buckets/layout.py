"""Which files of a run folder are kept in a bucket, and which of those every reader needs."""

import re
from pathlib import Path

from ..address import Address
from ..manifest import LOST, MANIFEST, PRUNED

_PARENTS = r"(?:parent/)*"  # A detached fork holds a copy of its parent.
_IN_ARTIFACT = re.compile(
    rf"({_PARENTS}(?:superseded/attempt-\d+/)?round-\d{{3,}}/(?:step-\d{{4,}}/)?[a-z_]+)/(.+)"
)
_DOCUMENT = re.compile(
    rf"{_PARENTS}(?:run\.json|waiting\.json|verdicts[\d-]*\.jsonl|(?:imports|inline|unfinished|tensorboard)/[^/]+)"
)


def artifact_of(name: str) -> str | None:
    """Return the folder of the artifact that holds this file, or None if none does."""
    match = _IN_ARTIFACT.fullmatch(name)
    return match[1] if match else None


def is_mirrored(name: str) -> bool:
    """Say whether a file belongs to the run itself, and not to its lock, its drafts or something else."""
    return bool(_IN_ARTIFACT.fullmatch(name) or _DOCUMENT.fullmatch(name)) and "/." not in name


def checkpoint_of(name: str) -> Address | None:
    """Return the address of the run's own checkpoint that holds this file, or None if none does."""
    artifact = artifact_of(name) or ""
    address = Address.parse(artifact) if Address.is_valid(artifact) else None
    return address if address and address.facts.is_checkpoint else None


def is_manifest(name: str) -> bool:
    """Say whether a file is the one whose upload commits an artifact."""
    return name == f"{artifact_of(name)}/{MANIFEST}"


def is_always_needed(name: str) -> bool:
    """Say whether a file is fetched when the run is opened. Tables and weights wait until they are read."""
    match = _IN_ARTIFACT.fullmatch(name)
    return match is None or match[2] in (MANIFEST, PRUNED, LOST)


def local_names(root: Path, below: Path | None = None) -> list[str]:
    """Return the run's files that are on this disk, or those of them in the folder `below`."""
    names = (path.relative_to(root).as_posix() for path in (below or root).rglob("*") if path.is_file())
    return sorted(filter(is_mirrored, names))
