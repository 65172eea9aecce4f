"""What every reward and judge is given, and what it gives back."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..core.conversations import Conversation
from ..core.prompts import Prompt


class RewardInput(NamedTuple):
    """One rollout with its prompt, its reference answer and the other columns of its row."""

    rollout_id: str
    prompt: Prompt
    answer: str | None  # The reference answer.
    columns: dict[str, Any]
    text: str
    ids: list[int]
    finished: bool  # False if the token limit cut the rollout off.
    opens_think: bool  # Whether the chat template ended the prompt with `<think>`.
    steps: list[str] | None = None  # The reasoning steps, set only for a function that rewards each one.
    conversation: Conversation | None = None  # With tools. `text` is then its transcript.
    prompt_id: str | None = None

    @property
    def reply(self) -> str:
        """The text that holds the answer. With tools it is the last turn, so that no result counts as one."""
        return self.conversation.reply if self.conversation else self.text

    @property
    def group_id(self) -> str:
        """The id of its group, with which its own id begins."""
        return self.rollout_id.rpartition(".")[0]


class TrainerState(NamedTuple):
    """The seed for a function's call, and the step counts that a TRL function gets as `trainer_state`."""

    seed: int
    global_step: int
    max_steps: int
    epochs_per_step: float = 0.0


class RewardValue(NamedTuple):
    """What one reward source gives one rollout: a number, an error, both or neither."""

    number: float | None  # None where the function does not apply, or failed.
    error: str | None = None
    steps: tuple[float | None, ...] | None = None  # Each reasoning step's reward, if the source has them.
    logged: dict[str, float | str | None] | None = None  # What a function reported besides.

    @property
    def has_failed(self) -> bool:
        """Whether it has an error, other than that the function returned NaN."""
        return self.error not in (None, NAN.error)

    @classmethod
    def of_steps(cls, steps: Sequence[float | None]) -> "RewardValue":
        """Build a value from step rewards. The rollout gets the lowest, ignoring None and NaN."""
        known = tuple(None if step is None or math.isnan(step) else step for step in steps)
        return cls(min((step for step in known if step is not None), default=None), None, known)


NAN = RewardValue(None, "returned NaN")  # It counts as an error, but is otherwise taken as None, as in TRL.


def by_group(outputs: Sequence[RewardInput]) -> list[list[RewardInput]]:
    """Split rollouts into their groups, in the order in which those first appear."""
    groups: dict[str, list[RewardInput]] = {}
    for output in outputs:
        groups.setdefault(output.group_id, []).append(output)
    return list(groups.values())
