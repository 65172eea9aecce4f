"""What makes two judges the same judge, and two questions to it the same question."""

from collections.abc import Sequence
from typing import NamedTuple

from ....storage.files import hash_value
from ...config import Function, Judge, LlmJudge, UnitTests
from ..outputs import RewardInput, by_group

KEY_DIGITS = 32


class Grader(NamedTuple):
    """A function, a language model, unit tests or people, as a reward or as the judge."""

    settings: Judge
    source: str | None = None  # A function's `source_id`.

    @property
    def identity(self) -> str:
        """A hash of what decides its answers. Its address, its limits and its role do not."""
        settings = self.settings
        if isinstance(settings, Function):
            per_step = getattr(settings, "per_step", False)
            return hash_value([self.source, settings.kwargs, settings.ranks, per_step])
        if isinstance(settings, LlmJudge):
            return hash_value([settings.model, settings.rubric, settings.ranks, settings.reasons])
        return hash_value(settings.deciding) if isinstance(settings, UnitTests) else "people"


def question_keys(outputs: Sequence[RewardInput], *, by_text: bool, ranks: bool) -> list[str]:
    """Return a hash of each rollout's question. Rollouts with the same hash get the same verdict.

    With `by_text`, a question is a text on a row of the data, or for a judge that `ranks`, a text in a group
    of texts. Without, it is one particular rollout in its group, because a function may look at anything.
    """
    keys = {}
    for group in by_group(outputs):
        first, texts = group[0], [output.text for output in group]
        others = sorted(texts) if ranks else None
        row = hash_value([first.prompt, first.answer, first.columns, others if by_text else texts])
        for index, output in enumerate(group):
            copy = texts[:index].count(output.text) if ranks else 0  # A ranking judge is shown each copy.
            own = [output.text, copy] if by_text else [output.rollout_id, output.ids, output.steps]
            keys[output.rollout_id] = hash_value([row, *own])[:KEY_DIGITS]
    return [keys[output.rollout_id] for output in outputs]
