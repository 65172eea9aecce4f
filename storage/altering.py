"""The few changes to committed artifacts: repairing one, deleting its weights, and setting it aside.

The caller must hold the run's lock. A kill in the middle of any of them leaves a sound run.
"""

import shutil
from collections.abc import Iterable
from graphlib import TopologicalSorter
from pathlib import Path

from .address import Address
from .artifact import Artifact
from .files import flush
from .manifest import LOST, PRUNED
from .record import Event
from .run_folder import SUPERSEDED, RunFolder


def restore(folder: RunFolder, damaged: Artifact, twin: Artifact, names: Iterable[str]) -> None:
    """Replace some damaged files of an artifact with the equal files of `twin`, and delete `twin`."""
    with folder.scratch() as scratch:
        twin.path.rename(scratch / "twin")
        folder.mirror.deleted(twin.path)
        for name in names:
            folder.put(scratch / "twin" / name, damaged.path / name)


def _mark(folder: RunFolder, artifact: Artifact, mark: str, text: str, names: Iterable[str]) -> None:
    """Delete some files of an artifact. The mark comes first, so a kill leaves no unexplained gap."""
    with folder.scratch() as scratch:
        (scratch / mark).write_text(text)
        flush(scratch / mark)
        folder.put(scratch / mark, artifact.path / mark)
    for name in names:
        folder.delete(artifact.path / name)


def drop_weights(folder: RunFolder, artifact: Artifact) -> None:
    """Delete all of an artifact's files but its tables, and mark it as pruned."""
    folder.mirror.wait()  # An upload that lost its files would commit nothing.
    _mark(folder, artifact, PRUNED, "", (n for n in artifact.manifest.files if not n.endswith(".parquet")))
    for path in artifact.path.iterdir():
        if path.is_dir():
            shutil.rmtree(path)


def give_up(folder: RunFolder, damaged: Artifact, names: Iterable[str]) -> None:
    """Delete a checkpoint's damaged files, and list them as lost. Its other files stay."""
    lost = sorted({*damaged.lost_files, *names})
    _mark(folder, damaged, LOST, "".join(f"{name}\n" for name in lost), lost)


def supersede(folder: RunFolder, first: Address, reason: str) -> str:
    """Move an artifact, and all that was made from it, into a numbered attempt folder.

    The later artifacts of its stage go too. With a lag they do not follow from it, but share its fault.
    """
    users: dict[str, list[str]] = {}
    for artifact in folder.artifacts():
        for link in artifact.manifest.inputs.values():
            users.setdefault(link.address, []).append(str(artifact.address))
    graph: dict[str, list[str]] = {}
    waiting = [str(each) for each in folder.addresses(first.stage) if each.order >= first.order]
    while waiting:
        if (address := waiting.pop()) not in graph:
            graph[address] = users.get(address, [])
            waiting += graph[address]

    attempt = Path(SUPERSEDED, f"attempt-{len(folder.attempts()) + 1:03d}")
    details = {"first": str(first), "reason": reason, "kept_in": attempt.as_posix()}
    folder.amend_record(Event(kind="superseded", details=details))
    folder.mirror.wait()
    # Each artifact is moved before its inputs, so a kill in between leaves a sound run.
    for address in TopologicalSorter(graph).static_order():
        artifact = folder.require(Address.parse(address))
        for name in artifact.kept_files:
            artifact.is_intact(name)  # This fetches it.
        folder.put(artifact.path, folder.path / attempt / address)
        folder.mirror.deleted(artifact.path)
    folder.mirror.wait()
    return f"{folder}/{attempt.as_posix()}"
