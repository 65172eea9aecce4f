"""The work on checkpoints that is not in the plan: deleting, saving at a stop, and repairing."""

from collections.abc import Callable

from ...storage import Artifact, DamagedRunError, Event, RunFolder, first_line
from ...storage.altering import give_up, restore
from ..core.errors import NotReproducibleError
from ..core.log import log
from ..stages.checkpoint import CHECKPOINT
from .job import Job
from .policies import PolicyCache

TABLE = "checkpoint.parquet"


class Checkpoints:
    """Deletes a run's old checkpoints, saves one when the run stops, and repairs damaged ones."""

    def __init__(self, folder: RunFolder, policies: PolicyCache, commit: Callable[[Job], Artifact]) -> None:
        """Take the run's folder and policies, and `commit`, which runs a job and commits its artifact."""
        self._folder = folder
        self._policies = policies
        self._commit = commit

    def _own(self) -> list[Artifact]:
        """Return the checkpoints in this run's own folder that are not pruned, oldest first."""
        found = self._folder.artifacts("checkpoint")
        return [each for each in found if not each.is_pruned and not self._folder.inherits(each.address)]

    def _save(self, update: Artifact) -> Artifact:
        return self._commit(Job(CHECKPOINT, update.address._replace(stage="checkpoint"), {"policy": update}))

    def drop_superseded(self) -> None:
        """Delete the mid-round checkpoints that a newer one has replaced, or that cannot be read.

        One is kept if it stands in for a round's checkpoint that has lost files.
        """
        own = self._own()
        standing_in = {
            self._folder.input_of(each, "policy").address.position for each in own if each.lost_files
        }
        kept = {each.address for each in own if each is own[-1] or each.address.position in standing_in}
        for address in self._folder.addresses("checkpoint"):
            if address.step is not None and address not in kept and not self._folder.inherits(address):
                self._folder.remove(address)

    def save_before_stopping(self) -> None:
        """Store the newest policy if it is in memory, so that a resume has no update to re-apply.

        A failure here costs only that time, so it must not hide the reason for stopping.
        """
        try:
            own = [each for each in self._folder.addresses("update") if not self._folder.inherits(each)]
            update = self._folder.require(own[-1]) if own else None
            if update and self._policies.holds(update) and not self._policies.weights.checkpoints_of(update):
                log.info("Saving a checkpoint before stopping. Ctrl-C skips it.")
                self._save(update)
                self.drop_superseded()
        except Exception as error:
            log.warning("No checkpoint was saved (%s). A resume rebuilds the weights.", first_line(error))

    def _rewrite_table(self, checkpoint: Artifact) -> None:
        """Write a checkpoint's table again from its manifest's summary, which holds the same values."""
        with self._folder.draft(checkpoint.address) as draft:
            draft.write_table("checkpoint", [checkpoint.summary])
            if draft.files()[TABLE] == checkpoint.manifest.files[TABLE]:
                self._folder.put(draft.path / TABLE, checkpoint.path / TABLE)

    def _rebuild(self, damaged: Artifact, names: list[str]) -> None:
        """Re-apply the updates that led to a damaged checkpoint, and save the result."""
        update, is_rounds_end = self._folder.input_of(damaged, "policy"), damaged.address.step is None
        try:
            self._policies.learner(update)
        except NotReproducibleError as error:
            # A finished round is not done again, because later rounds may depend on it.
            if self._folder.locate(damaged.address._replace(step=None)):
                raise DamagedRunError(
                    f"{damaged.path} is damaged, and cannot be rebuilt. {error} "
                    "Restore it from a copy of the run."
                ) from error
            raise
        if self._folder.locate(at_step := update.address._replace(stage="checkpoint")):
            self._folder.remove(at_step)
        rebuilt = self._save(update)
        is_exact = all(rebuilt.manifest.files.get(name) == damaged.manifest.files[name] for name in names)
        details = {"checkpoint": str(damaged.address), "exact": is_exact}
        self._folder.amend_record(Event(kind="checkpoint_rebuilt", details=details))
        # Other artifacts link to the one at a round's end, so only identical files may repair it.
        if is_rounds_end and is_exact and not damaged.lost_files:
            restore(self._folder, damaged, rebuilt, names)
        elif is_rounds_end:
            give_up(self._folder, damaged, names)
        log.info("Rebuilt %s%s.", damaged.address, "" if is_exact else ", up to rounding")

    def mend(self) -> None:
        """Rebuild whatever is damaged in the last round's checkpoint, or in a newer one."""
        own = self._own()
        last_round = max((each.address.round for each in own if each.address.step is None), default=0)
        for checkpoint in (each for each in own if each.address.round >= last_round):
            damaged = self._policies.weights.damaged_files(checkpoint)
            if TABLE in damaged:
                self._rewrite_table(checkpoint)
            has_stand_in = any(each.address.round == last_round and each.address.step for each in own)
            excused = [TABLE, *(checkpoint.lost_files if has_stand_in else ())]
            if names := [name for name in damaged if name not in excused]:
                self._rebuild(checkpoint, names)
