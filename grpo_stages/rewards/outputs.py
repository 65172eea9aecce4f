"""A rollout together with its prompt's row: all that any reward looks at."""

from typing import Any, NamedTuple

from ..core.prompts import Prompt


class RewardInput(NamedTuple):
    rollout_id: str
    prompt: Prompt
    answer: str | None  # The reference answer.
    columns: dict[str, Any]
    text: str
    ids: list[int]
    finished: bool  # False where the token limit cut it off.
    opens_think: bool  # The chat template ended the prompt with `<think>`.
    steps: list[str] | None = None  # Only for a function that rewards each reasoning step.
