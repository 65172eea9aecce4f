"""Which artifact holds a policy's weights, if any does and is undamaged."""

from pathlib import Path

from ...storage import Artifact, RunFolder
from ..core.log import log


class StoredWeights:
    """Finds the stored weights of a policy.

    A damaged checkpoint counts as absent, so its weights are rebuilt like those of a pruned one.
    """

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._opened: dict[tuple[Path, str], Artifact] = {}  # Each remembers which files it has hashed.
        self._reported: set[Path] = set()

    def checkpoints_of(self, update: Artifact) -> list[Artifact]:
        """Return the checkpoints of an update that are not pruned. Their files are not checked."""
        addresses = (
            update.address._replace(step=step, stage="checkpoint") for step in (None, update.address.step)
        )
        found = (each for each in map(self._folder.find, addresses) if each and not each.is_pruned)
        return [each for each in found if each.manifest.inputs["policy"].id == update.id]

    def damaged_files(self, checkpoint: Artifact, prefix: str = "") -> list[str]:
        """Return the missing or changed files whose names begin with `prefix`, and warn once about each."""
        checkpoint = self._opened.setdefault((checkpoint.path, checkpoint.id), checkpoint)
        names = (name for name in checkpoint.manifest.files if name.startswith(prefix))
        damaged = [name for name in names if not checkpoint.is_intact(name)]
        news = {checkpoint.path / name for name in damaged if name not in checkpoint.lost_files}
        for path in news - self._reported:
            self._reported.add(path)
            log.warning("%s is missing, or has changed since it was committed. It is being rebuilt.", path)
        return damaged

    def find(self, policy: Artifact, *, weights_only: bool = False) -> Artifact | None:
        """Return the artifact that holds this policy's weights, or None if they must be rebuilt.

        Unless `weights_only` is set, a checkpoint's optimizer state must be undamaged too.
        """
        if policy.address.facts.holds_policy:
            return policy
        if policy.address.facts.is_update:
            candidates = self.checkpoints_of(policy)
        else:
            candidates = [] if policy.is_pruned else [policy]
        for checkpoint in candidates:
            damaged = self.damaged_files(checkpoint, "policy/" if weights_only else "")
            if all(name.endswith(".parquet") for name in damaged):  # Loading reads no table.
                return self._opened[checkpoint.path, checkpoint.id]
        return None
