"""Splitting a rollout into reasoning steps, at the boundaries of the tokens that were sampled."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from ...core.rollouts import Rollouts
from ...core.tokenizing import decode


class ReasoningStep(NamedTuple):
    """One reasoning step of a rollout."""

    end: int  # The index of its last token.
    text: str
    prefix: str  # The rollout's text from its start to the end of this step.


def step_ends(tokenizer: Any, ids: Sequence[int], delimiter: str, keeps_special: bool = True) -> list[int]:
    """Return the index of each reasoning step's last token.

    A step ends with the token that completes a delimiter after some text. The last step ends with the
    rollout.
    """
    ends, start, text_of = [], 0, partial(decode, tokenizer, keeps_special=keeps_special)
    for index in range(len(ids)):
        if delimiter in text_of(ids[start : index + 1]).lstrip():
            ends.append(index)
            start = index + 1
    if ends and not text_of(ids[start:]).strip():
        ends.pop()  # What follows it, such as the EOS, is no step of its own.
    return [*ends, len(ids) - 1]


def split_steps(
    tokenizer: Any, ids: list[int], text: str, finished: bool, delimiter: str
) -> list[ReasoningStep]:
    """Split one rollout, given its tokens and its stored text. A finished one ends with an EOS."""
    said = ids[:-1] if finished else ids
    # The steps must add up to the stored text. If version 1 of a stage stored it, it has no special tokens.
    keeps_special = decode(tokenizer, said, keeps_special=False) != text
    ends = step_ends(tokenizer, said, delimiter, keeps_special)[:-1]
    prefixes = [*(decode(tokenizer, ids[: end + 1], keeps_special) for end in ends), text]
    return [
        ReasoningStep(end, prefix[len(before) :], prefix)
        for end, prefix, before in zip([*ends, len(ids) - 1], prefixes, ["", *prefixes], strict=False)
    ]


def steps_of(tokenizer: Any, batch: Rollouts, delimiter: str) -> list[list[ReasoningStep]]:
    """Split every rollout of a batch."""
    rollouts = zip(batch.completion_ids, batch.completion, batch.finish_reason, strict=True)
    return [split_steps(tokenizer, ids, text, reason == "stop", delimiter) for ids, text, reason in rollouts]
