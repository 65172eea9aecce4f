"""Checking prompt lengths after templating, without tokenizing the prompts that are clearly short enough."""

import unicodedata

from ..core.prompts import Prompt, as_messages
from .rendering import Renderer
from .tool_columns import Schemas

_SLACK = 8  # Extra tokens allowed per message for what a tokenizer adds itself, such as a leading space.
_MAX_CHARACTERS_PER_TOKEN = 256


class LengthCheck:
    """Checks prompts against a limit in tokens, and keeps an upper bound on the longest that fits."""

    def __init__(self, renderer: Renderer, limit: int) -> None:
        self.renderer = renderer
        self._limit = limit
        self._overheads: dict[tuple[str, ...], int] = {}
        self.longest = 0  # No prompt that fits has more tokens.

    def _overhead(self, prompt: Prompt) -> int:
        """Return an upper bound on the tokens that the template adds to a prompt with these roles.

        As a side effect, it raises `UserError` if the template rejects the roles.
        """
        roles = () if isinstance(prompt, str) else tuple(message["role"] for message in prompt)
        if roles not in self._overheads:
            empty: Prompt = [{"role": role, "content": "."} for role in roles] or "."
            self._overheads[roles] = len(self.renderer.ids(empty)) + _SLACK * max(1, len(roles))
        return self._overheads[roles]

    def fits(self, prompt: Prompt, tools: Schemas | None = None) -> bool:
        """Whether the rendered prompt is within the limit.

        The prompt is tokenized only if its size in bytes does not decide the question.
        """
        messages = as_messages(prompt)
        # A token is at least a byte, even once the tokenizer has normalised the text.
        size = sum(_bytes_at_most(message["content"]) for message in messages)
        if size > _MAX_CHARACTERS_PER_TOKEN * self._limit:
            return False
        # The size covers neither tools nor a message's other keys, such as tool calls.
        has_more = tools or any(len(message) > 2 for message in messages)
        if has_more or (tokens := size + self._overhead(prompt)) > self._limit:
            tokens = len(self.renderer.ids(prompt, tools))
        if tokens <= self._limit:
            self.longest = max(self.longest, tokens)
        return tokens <= self._limit


def _bytes_at_most(text: str) -> int:
    if text.isascii():
        return len(text)
    return max(len(text.encode()), len(unicodedata.normalize("NFKD", text).encode()))
