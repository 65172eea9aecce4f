"""Telling what a model says from what it thinks."""

import re

ANSWER_TAG = re.compile(r"<answer>((?:(?!</?answer>).)*+)</answer>", re.DOTALL | re.IGNORECASE)
# How models begin and end their thinking: plain tags, gpt-oss's channels, Gemma 4's, and Magistral's.
_THINKING_MARKS = {
    "thinking>": "think>",
    "<|channel|>analysis<|message|>": "<think>",
    "<|channel|>final<|message|>": "</think>",
    "<|channel>thought": "<think>",
    "<channel|>": "</think>",
    "[THINK]": "<think>",
    "[/THINK]": "</think>",
}


def visible_part(completion: str, opens_think: bool = False) -> str:
    """Return the text after the thinking. `opens_think` says that the prompt ended inside a `<think>`."""
    for mark, tag in _THINKING_MARKS.items():
        completion = completion.replace(mark, tag)
    _, closed, visible = completion.rpartition("</think>")
    return "" if opens_think and not closed else visible.partition("<think>")[0]


def tagged_answers(text: str) -> list[str]:
    """Return the content of each `<answer>...</answer>` in a text, in order."""
    return ANSWER_TAG.findall(text)
