"""A prompt, which is plain text or chat messages."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

Messages = list[dict[str, Any]]
Prompt = str | Messages


def stored_prompt(row: Mapping[str, Any]) -> Prompt:
    """Return the prompt in a row of a prompts table, where chat messages are stored as JSON."""
    return json.loads(row["prompt"]) if row["is_chat"] else row["prompt"]


def as_messages(prompt: Prompt) -> Messages:
    """Return the prompt as chat messages. Plain text becomes one user message."""
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def as_text(prompt: Prompt) -> str:
    """Return the contents of the prompt's messages, without roles and with blank lines between them."""
    return "\n\n".join(message["content"] for message in as_messages(prompt))


def _calls(prompt: Prompt) -> list[Any]:
    return [message["tool_calls"] for message in as_messages(prompt) if message.get("tool_calls")]


def prompt_id(prompt: Prompt, *more: Any) -> str:
    """Return a hash of the prompt, and of any `more` that tells two rows apart, as 16 hex digits.

    Plain text has the same id as one user message with that text. The kind and amount of white space between
    words do not matter.
    """
    turns = [f"{message['role']}\0{' '.join(message['content'].split())}" for message in as_messages(prompt)]
    turns += [json.dumps(each, sort_keys=True, default=str) for each in (*_calls(prompt), *more)]
    return hashlib.sha256("\0".join(turns).encode()).hexdigest()[:16]


def prompt_columns(prompt: Prompt) -> dict[str, Any]:
    """Return the columns in which a table stores a prompt. `stored_prompt` does the reverse."""
    is_chat = not isinstance(prompt, str)
    return {
        "prompt_id": prompt_id(prompt),
        "prompt": json.dumps(prompt) if is_chat else prompt,
        "is_chat": is_chat,
    }
