"""Which artifact holds a policy's weights, if any does and is undamaged."""

import logging

from grpo_flow.storage.artifact import Artifact
from grpo_flow.storage.run_folder import RunFolder

log = logging.getLogger("grpo_flow")


class StoredWeights:
    """A damaged checkpoint counts as absent, so its weights are rebuilt as a pruned one's are."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._opened: dict[tuple[object, str], Artifact] = {}  # Each remembers which files it has hashed.
        self._reported: set[str] = set()

    def checkpoints_of(self, update: Artifact) -> list[Artifact]:
        """The checkpoints of an update that are not pruned. Their files are not read."""
        addresses = (
            update.address._replace(step=step, stage="checkpoint") for step in (update.address.step, None)
        )
        return [
            checkpoint
            for checkpoint in filter(None, map(self._folder.find, addresses))
            if not checkpoint.is_pruned and checkpoint.manifest.inputs["policy"].id == update.id
        ]

    def intact(self, checkpoint: Artifact, *, weights_only: bool = False) -> Artifact | None:
        """The checkpoint, unless one of the files that are needed is missing or has changed."""
        checkpoint = self._opened.setdefault((checkpoint.path, checkpoint.id), checkpoint)
        needed = (
            name for name in checkpoint.manifest.files if name.startswith("policy/") or not weights_only
        )
        damaged = next((name for name in needed if not checkpoint.is_intact(name)), None)
        if damaged and checkpoint.id not in self._reported:
            self._reported.add(checkpoint.id)
            log.warning(
                "%s is missing, or has changed since it was committed. Rebuilding from the stored updates.",
                checkpoint.path / damaged,
            )
        return None if damaged else checkpoint

    def find(self, policy: Artifact, *, weights_only: bool = False) -> Artifact | None:
        """The artifact that holds this policy's weights, and unless `weights_only` its optimizer's state."""
        if policy.address.stage in ("model", "sft"):
            return policy
        if policy.address.stage == "update":
            candidates = self.checkpoints_of(policy)
        else:
            candidates = [] if policy.is_pruned else [policy]
        return next(filter(None, (self.intact(each, weights_only=weights_only) for each in candidates)), None)
