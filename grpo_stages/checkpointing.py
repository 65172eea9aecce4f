"""A run's checkpoints outside the plan: dropping old ones, saving one at a stop, and mending damaged ones."""

import logging
from collections.abc import Callable

from grpo_flow.grpo_stages.job import Job
from grpo_flow.grpo_stages.resident import Resident
from grpo_flow.grpo_stages.stage import NotReproducibleError
from grpo_flow.grpo_stages.stages.checkpoint import CHECKPOINT
from grpo_flow.storage.artifact import Artifact
from grpo_flow.storage.errors import DamagedRunError, first_line
from grpo_flow.storage.manifest import Event
from grpo_flow.storage.pruning import drop_weights
from grpo_flow.storage.run_folder import RunFolder

log = logging.getLogger("grpo_flow")


class Checkpoints:
    def __init__(self, folder: RunFolder, resident: Resident, commit: Callable[[Job], Artifact]) -> None:
        """`commit` runs a job and commits its artifact."""
        self._folder = folder
        self._resident = resident
        self._commit = commit

    def _own(self) -> list[Artifact]:
        """The checkpoints in this run's folder that have weights, oldest first."""
        found = self._folder.artifacts("checkpoint")
        return [each for each in found if not each.is_pruned and not self._folder.inherits(each.address)]

    def _save(self, update: Artifact) -> Artifact:
        return self._commit(Job(CHECKPOINT, update.address._replace(stage="checkpoint"), {"policy": update}))

    def drop_superseded(self) -> None:
        """Delete every checkpoint from the middle of a round that a newer one has replaced."""
        for checkpoint in self._own()[:-1]:
            if checkpoint.address.step is not None:
                self._folder.remove(checkpoint.address)

    def save_before_stopping(self) -> None:
        """Store the newest policy if it is in memory, so that a resume has no update to apply again.

        A failure here costs only that time, so it must not hide the reason for stopping.
        """
        try:
            own = [each for each in self._folder.addresses("update") if not self._folder.inherits(each)]
            update = self._folder.require(own[-1]) if own else None
            if (
                update
                and self._resident.holds_policy(update)
                and not self._resident.weights.checkpoints_of(update)
            ):
                log.info("Saving a checkpoint before stopping. Interrupt again to skip it.")
                self._save(update)
                self.drop_superseded()
        except Exception as error:
            log.warning("No checkpoint was saved (%s). A resume rebuilds the weights.", first_line(error))

    def _rebuild(self, damaged: Artifact) -> None:
        update = self._folder.input_of(damaged, "policy")
        try:
            self._resident.learner(update)
        except NotReproducibleError as error:
            if damaged.address.step is None:  # Later rounds may rest on it, and are not given up for it.
                raise DamagedRunError(
                    f"{damaged.path} is damaged, and cannot be rebuilt. {error} "
                    "Restore it from a copy of the run."
                ) from error
            self._folder.remove(damaged.address)
            raise
        if damaged.address.step is not None:
            self._folder.remove(damaged.address)
        rebuilt = self._save(update)
        is_exact = rebuilt.manifest.files == damaged.manifest.files
        details = {"checkpoint": str(damaged.address), "exact": is_exact}
        self._folder.amend_record(Event(kind="checkpoint_rebuilt", details=details))
        # Other artifacts link to the one at a round's end, so it can take only the very same files.
        if damaged.address.step is None and is_exact:
            self._folder.restore(damaged, rebuilt)
        elif damaged.address.step is None:
            drop_weights(damaged)
        log.info("Rebuilt %s%s.", damaged.address, "" if is_exact else ", up to rounding")

    def mend(self) -> None:
        """Rebuild the checkpoints that going on needs, if damaged: the newest, and the last round's."""
        own = self._own()
        ends = [each for each in own if each.address.step is None]
        for checkpoint in dict.fromkeys([*ends[-1:], *own[-1:]]):
            if self._resident.weights.intact(checkpoint) is None:
                self._rebuild(checkpoint)
