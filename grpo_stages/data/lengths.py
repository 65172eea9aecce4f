"""Prompt lengths after templating, without tokenizing the many prompts that are plainly short enough."""

import unicodedata

from ..core.prompts import Prompt, as_messages
from .rendering import Renderer

_SLACK = 8  # Tokens a message for what a tokenizer adds of its own, such as a leading space.
_MAX_CHARACTERS_PER_TOKEN = 256


class LengthCheck:
    def __init__(self, renderer: Renderer, limit: int) -> None:
        self._renderer = renderer
        self._limit = limit
        self._overheads: dict[tuple[str, ...], int] = {}
        self.longest = 0  # No prompt that fits has more tokens.

    def _overhead(self, prompt: Prompt) -> int:
        """What the template adds to a prompt with these roles. Also finds roles that it rejects."""
        roles = () if isinstance(prompt, str) else tuple(message["role"] for message in prompt)
        if roles not in self._overheads:
            empty: Prompt = [{"role": role, "content": "."} for role in roles] or "."
            self._overheads[roles] = len(self._renderer.ids(empty)) + _SLACK * max(1, len(roles))
        return self._overheads[roles]

    def fits(self, prompt: Prompt) -> bool:
        messages = as_messages(prompt)
        # A token is at least a byte, even once the tokenizer has normalised the text.
        size = sum(_bytes_at_most(message["content"]) for message in messages)
        if size > _MAX_CHARACTERS_PER_TOKEN * self._limit:
            return False
        tokens = size + self._overhead(prompt)
        if tokens > self._limit or any(len(message) > 2 for message in messages):  # Say, tool calls.
            tokens = len(self._renderer.ids(prompt))
        if tokens <= self._limit:
            self.longest = max(self.longest, tokens)
        return tokens <= self._limit


def _bytes_at_most(text: str) -> int:
    if text.isascii():
        return len(text)
    return max(len(text.encode()), len(unicodedata.normalize("NFKD", text).encode()))
