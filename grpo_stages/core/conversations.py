"""A rollout that has several turns, as messages and as text."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from .prompts import Messages, Prompt, as_messages

THINKING_KEYS = ("reasoning_content", "thinking")


class Conversation(NamedTuple):
    """What rewards are told about a rollout with tools, besides its transcript."""

    messages: Messages  # Those after the prompt.
    observation: str | None  # What the environment added to the prompt.
    reply: str  # The policy's last turn as it wrote it, or nothing if that turn was a call.
    sampled_tokens: int
    rewards: dict[str, tuple[float | None, str | None]]  # Those that ran beside the environment, with errors.


def with_observation(prompt: Prompt, observation: str | None) -> Messages:
    """Return the prompt as messages, with an environment's first observation added to the last of them."""
    *earlier, last = as_messages(prompt)
    return [*earlier, last | {"content": last["content"] + (observation or "")}]


def _parts(message: dict[str, Any]) -> Iterator[tuple[str, str]]:
    yield from (("thinking", message[key]) for key in THINKING_KEYS if message.get(key))
    if message["content"].strip() or not message.get("tool_calls"):
        yield "result" if message["role"] == "tool" else message["role"], message["content"]
    for call in message.get("tool_calls", ()):
        function = call["function"]
        yield "call", f"{function['name']} {json.dumps(function['arguments'], ensure_ascii=False)}"


def transcript(messages: Messages, observation: str | None = None) -> str:
    """Write a conversation as text, for people, judges and reward models.

    Only the first line of each part begins at the margin, so the policy cannot forge a tool's result.
    """
    parts = [("environment", observation)] if observation else []
    parts += [part for message in messages for part in _parts(message)]
    return "\n".join(f"[{role}] " + "\n  ".join(text.strip().splitlines()) for role, text in parts)
