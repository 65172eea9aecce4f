"""State that is spread over a chain of artifacts, each with the one before as its input `previous`."""

from collections.abc import Callable, Mapping
from typing import Generic, TypeVar

from ...storage import Artifact, RunFolder
from ..algorithms.streaks import Streak
from ..stages.common.stored_rewards import stored_model_scores
from ..stages.curriculum import stored_streaks

V = TypeVar("V")


class Chain(Generic[V]):
    """The entries of a chain's artifacts, in one mapping. As the run moves forward, each is read once."""

    def __init__(
        self,
        folder: RunFolder,
        entries_of: Callable[[Artifact], Mapping[str, V]],
        starts_afresh: Callable[[Artifact], bool] = lambda _: False,
    ) -> None:
        self._folder, self._entries_of, self._starts_afresh = folder, entries_of, starts_afresh
        self._newest_id: str | None = None
        self._entries: dict[str, V] = {}

    def __call__(self, newest: Artifact | None) -> Mapping[str, V]:
        """Return the entries up to this artifact. A later entry replaces an earlier one with its key."""
        unread, artifact = [], newest
        while artifact is not None and artifact.id != self._newest_id:
            unread.append(artifact)
            has_previous = "previous" in artifact.manifest.inputs and not self._starts_afresh(artifact)
            artifact = self._folder.input_of(artifact, "previous") if has_previous else None
        entries, self._newest_id = {} if artifact is None else self._entries, None
        for each in reversed(unread):
            entries.update(self._entries_of(each))
        self._entries, self._newest_id = entries, newest.id if newest else None
        return entries


class StoredHistory:
    """The `History` service."""

    def __init__(self, folder: RunFolder) -> None:
        self.streaks: Chain[Streak] = Chain(folder, stored_streaks)
        self.model_scores: Chain[float] = Chain(
            folder, lambda scores: stored_model_scores(scores, folder.input_of(scores, "rollouts"))
        )
