"""The input of every reward: a rollout together with its prompt's row."""

from typing import Any, NamedTuple

from ..core.prompts import Prompt


class RewardInput(NamedTuple):
    """One rollout with its prompt, its gold answer and the other columns of its row."""

    rollout_id: str
    prompt: Prompt
    answer: str | None  # The gold answer.
    columns: dict[str, Any]
    text: str
    ids: list[int]
    finished: bool  # False if the token limit cut the rollout off.
    opens_think: bool  # Whether the chat template ended the prompt with `<think>`.
    steps: list[str] | None = None  # The reasoning steps, set only for a function that rewards each one.
