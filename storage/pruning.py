"""Freeing disk space by deleting the checkpoints that can be rebuilt by re-applying the stored updates."""

import shutil
from pathlib import Path

from pydantic import BaseModel

from .artifact import MANIFEST, PRUNED, Artifact
from .files import flush
from .manifest import Event
from .run_folder import RunFolder


class Pruning(BaseModel):
    """What `prune` deleted, or in a dry run would delete. Checkpoints are given by their addresses."""

    pruned: list[str]
    freed_bytes: int
    kept_inexact: list[str]  # The checkpoints that were kept because they could not be rebuilt exactly.


def _heavy_files(checkpoint: Artifact) -> list[Path]:
    paths = [checkpoint.path / name for name in checkpoint.manifest.files if not name.endswith(".parquet")]
    return [path for path in paths if path.exists()]


def _drop_weights(checkpoint: Artifact) -> None:
    # The mark is written first, so a kill in between leaves extra files rather than unexplained gaps.
    (checkpoint.path / PRUNED).touch()
    flush(checkpoint.path)
    for path in checkpoint.path.iterdir():
        if path.is_dir():
            shutil.rmtree(path)
        elif path.name not in (MANIFEST, PRUNED) and path.suffix != ".parquet":
            path.unlink()


def _check_replayable(folder: RunFolder) -> None:
    """Check the lineage, and every file that re-applying the updates needs.

    After pruning, these files are the only way to get the deleted weights back.
    """
    folder.check_lineage()
    for artifact in folder.artifacts():
        if artifact.address.facts.holds_policy or artifact.address.step is not None:
            for name in artifact.manifest.files:
                artifact.file(name)


def _set_up(update: Artifact) -> list[object]:
    runtime, versions = update.manifest.runtime, update.manifest.versions
    return [
        *map(runtime.get, ("hardware", "threads", "precision", "ranks")),
        *map(runtime.get, ("onednn", "onednn_layers", "weight_gradients")),
        *map(versions.get, ("torch", "transformers")),
    ]


def _inexact_rounds(folder: RunFolder) -> set[int]:
    """Return the rounds whose checkpoints could not be rebuilt bit for bit on the run's latest set-up."""
    updates = folder.artifacts("update")
    rounds = {
        update.address.round
        for update in updates
        if not update.manifest.runtime["deterministic"]
        or _set_up(update) != _set_up(updates[-1])
        or update.manifest.settings["function"]  # A user's loss, whose file may change.
    }
    for _, at in folder.inexact_replays():
        rounds |= {at.round, at.round + (at.step is None)}
    return rounds


def prune(run: str | Path, *, inexact: bool = False, dry_run: bool = False) -> Pruning:
    """Delete the weights and optimizer state of every round's checkpoint but the newest."""
    folder = RunFolder(run)
    folder.record()  # Before the lock, which would create the folder.
    with folder.locked():
        ends = [artifact for artifact in folder.artifacts("checkpoint") if artifact.address.step is None]
        old = [end for end in ends[:-1] if not folder.inherits(end.address) and _heavy_files(end)]
        inexact_rounds = _inexact_rounds(folder)
        kept = [end for end in old if end.address.round in inexact_rounds and not inexact]
        chosen = [end for end in old if end not in kept]
        result = Pruning(
            pruned=[str(end.address) for end in chosen],
            freed_bytes=sum(path.stat().st_size for end in chosen for path in _heavy_files(end)),
            kept_inexact=[str(end.address) for end in kept],
        )
        if chosen and not dry_run:
            _check_replayable(folder)
            for end in chosen:
                _drop_weights(end)
            folder.amend_record(Event(kind="pruned", details=result.model_dump()))
    return result
