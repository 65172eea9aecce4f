"""Making a fork independent of its parent, by copying what they share into the fork's folder `parent/`."""

import shutil
from pathlib import Path

from .address import Address
from .errors import UserError
from .manifest import COPIED_PARENT, RECORD
from .record import Event, Parent
from .run_folder import RunFolder


def _inside(parent: Parent) -> Parent:
    return parent.model_copy(update={"relative_path": COPIED_PARENT, "attempts": 0})


def _copy(fork: RunFolder, child: RunFolder, shared: list[Address], target: Path) -> None:
    """Copy the parent of `child` to `target`: its records, its shared artifacts, and its own parent."""
    assert child.inheritance is not None
    parent = child.inheritance.parent
    for address in (each for each in shared if not parent.inherits(each)):
        if artifact := fork.find(address):
            for name in artifact.kept_files:
                artifact.file(name)
            fork.copy_in(artifact.path, target / str(address))
    for pattern in ("verdicts*.jsonl", "imports/*", "inline/*"):
        for path in parent.path.glob(pattern):
            fork.copy_in(path, target / path.relative_to(parent.path))
    record = parent.record()
    if record.parent:
        _copy(fork, parent, list(filter(parent.inherits, shared)), target / COPIED_PARENT)
        record.parent = _inside(record.parent)
    fork.write_document((target / RECORD).relative_to(fork.path).as_posix(), record)


def detach(run: str | Path | RunFolder) -> int:
    """Copy into a fork what it reads from its parent, which may then go. Return the bytes copied."""
    folder = run if isinstance(run, RunFolder) else RunFolder(run)
    if folder.record().parent is None:
        raise UserError(f"{folder} is no fork, so it has no parent to be detached from.")
    with folder.locked():
        origin, target = folder.record().parent, folder.path / COPIED_PARENT
        if origin is None or origin.is_copied:
            return 0
        folder.check_lineage()
        shutil.rmtree(target, ignore_errors=True)  # A killed attempt may have left some of it.
        _copy(folder, folder, list(filter(folder.inherits, folder.addresses())), target)
        folder.amend_record(Event(kind="detached", details={"parent": origin.path}), parent=_inside(origin))
    return sum(path.stat().st_size for path in target.rglob("*") if path.is_file())
