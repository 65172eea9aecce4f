"""What the run's judge has been asked, and the labels that people have imported."""

from collections.abc import Collection

from ...storage import Address, Artifact, RunFolder
from ...storage.labelling import Import, stored_imports
from ..stages.protocols import Correction, Corrections
from .history import Chain


def _questions_of(labels: Artifact) -> dict[str, None]:
    return dict.fromkeys(filter(None, labels.table("labels", ["question"])["question"].to_pylist()))


class StoredLabels:
    """The `Labelling` service."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._questions = Chain(folder, _questions_of, lambda each: bool(each.summary.get("is_new_judge")))

    def questions(self, newest: Artifact | None) -> Collection[str]:
        """Return the questions of a `label` artifact and of all those before it that had its judge."""
        return self._questions(newest)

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
