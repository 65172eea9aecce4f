"""A prompt, which is plain text or chat messages."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

Messages = list[dict[str, Any]]
Prompt = str | Messages


def stored_prompt(row: Mapping[str, Any]) -> Prompt:
    """The prompt of a row of a prompts table."""
    return json.loads(row["prompt"]) if row["is_chat"] else row["prompt"]


def as_messages(prompt: Prompt) -> Messages:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def as_text(prompt: Prompt) -> str:
    return "\n\n".join(message["content"] for message in as_messages(prompt))


def prompt_id(prompt: Prompt) -> str:
    """The same for text and for one user message, and whatever the white space."""
    turns = (f"{message['role']}\0{' '.join(message['content'].split())}" for message in as_messages(prompt))
    return hashlib.sha256("\0".join(turns).encode()).hexdigest()[:16]
