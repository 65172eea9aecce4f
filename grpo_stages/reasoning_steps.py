"""Splitting an output into reasoning steps, on the tokens that were sampled."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from grpo_flow.grpo_stages.data.rendering import decode
from grpo_flow.storage.artifact import Row


class ReasoningStep(NamedTuple):
    end: int  # The index of its last token.
    text: str
    prefix: str  # The output up to its end.


def step_ends(tokenizer: Any, ids: Sequence[int], delimiter: str) -> list[int]:
    """A step ends with the token that completes a delimiter after some text. The last ends the output."""
    ends, start = [], 0
    for index in range(len(ids)):
        if delimiter in decode(tokenizer, ids[start : index + 1]).lstrip():
            ends.append(index)
            start = index + 1
    if ends and not decode(tokenizer, ids[start:]).strip():
        ends.pop()  # What follows it, such as the EOS, is no step of its own.
    return [*ends, len(ids) - 1]


def split_steps(tokenizer: Any, rollout: Row, delimiter: str) -> list[ReasoningStep]:
    ids = rollout["completion_ids"]
    ends = step_ends(tokenizer, ids[:-1] if rollout["finish_reason"] == "stop" else ids, delimiter)[:-1]
    prefixes = [*(decode(tokenizer, ids[: end + 1]) for end in ends), rollout["completion"]]
    return [
        ReasoningStep(end, prefix[len(before) :], prefix)
        for end, prefix, before in zip([*ends, len(ids) - 1], prefixes, ["", *prefixes], strict=False)
    ]
