"""Freeing disk: deleting the checkpoints that replaying the stored updates gives back."""

import shutil
from pathlib import Path

from pydantic import BaseModel

from grpo_flow.storage.artifact import MANIFEST, PRUNED, Artifact
from grpo_flow.storage.files import flush
from grpo_flow.storage.manifest import Event
from grpo_flow.storage.run_folder import RunFolder


class Pruning(BaseModel):
    pruned: list[str]
    freed_bytes: int
    kept_inexact: list[str]  # Made with non-deterministic kernels, so a replay would only come close.


def _heavy_files(checkpoint: Artifact) -> list[Path]:
    paths = [checkpoint.path / name for name in checkpoint.manifest.files if not name.endswith(".parquet")]
    return [path for path in paths if path.exists()]


def _drop_weights(checkpoint: Artifact) -> None:
    # The mark comes first, so that a kill in between leaves files to spare and none missing.
    (checkpoint.path / PRUNED).touch()
    flush(checkpoint.path)
    for path in checkpoint.path.iterdir():
        if path.is_dir():
            shutil.rmtree(path)
        elif path.name not in (MANIFEST, PRUNED) and path.suffix != ".parquet":
            path.unlink()


def _check_replayable(folder: RunFolder) -> None:
    """What is about to be the only way back to those weights must be whole."""
    folder.check_lineage()
    for artifact in folder.artifacts():
        if artifact.address.stage in ("model", "sft") or artifact.address.step is not None:
            for name in artifact.manifest.files:
                artifact.file(name)


def prune(run: str | Path, *, inexact: bool = False, dry_run: bool = False) -> Pruning:
    """Delete the weights and optimizer state of every round's checkpoint but the newest."""
    folder = RunFolder(run)
    folder.record()  # Before the lock, which would create the folder.
    with folder.locked():
        ends = [artifact for artifact in folder.artifacts("checkpoint") if artifact.address.step is None]
        old = [end for end in ends[:-1] if not folder.inherits(end.address) and _heavy_files(end)]
        updates = folder.artifacts("update")
        inexact_rounds = {
            each.address.round for each in updates if not each.manifest.runtime["deterministic"]
        }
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
