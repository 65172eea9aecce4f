"""What the run's judge has been asked, and the labels that people have imported."""

from collections.abc import Collection

from ...storage import Address, Artifact, RunFolder
from ...storage.labelling import Import, stored_imports
from ..stages.protocols import Correction, Corrections


class StoredLabels:
    """The `Labelling` service. It reads each `label` artifact once, as long as the run moves forward."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._newest_id: str | None = None
        self._questions: set[str] = set()

    def questions(self, newest: Artifact | None) -> Collection[str]:
        """Return the questions of a `label` artifact and of all those before it that had its judge."""
        found: set[str] = set()
        artifact = newest
        while artifact is not None and artifact.id != self._newest_id:
            found.update(filter(None, artifact.table("labels", ["question"])["question"].to_pylist()))
            has_previous = "previous" in artifact.manifest.inputs and not artifact.summary.get("is_new_judge")
            artifact = self._folder.input_of(artifact, "previous") if has_previous else None
        if artifact is None:
            self._questions = set()
        self._questions |= found
        self._newest_id = newest.id if newest else None
        return self._questions

    def imports(self, round: int) -> list[Import]:
        """Return the files of labels that join the run at the start of a round."""
        return [each for each in stored_imports(self._folder) if each.round == round]

    def corrections(self, round: int) -> Corrections:
        """Return the labels of rollouts that have been imported up to the start of a round."""
        return {
            (label.prompt_id, label.completion): Correction(label.label, each.round)
            for each in stored_imports(self._folder)
            for label in (each.labels if each.round <= round else ())
            if Address.is_valid(label.rollout_id.partition(":")[0])  # The side of a pair has no such id.
        }
