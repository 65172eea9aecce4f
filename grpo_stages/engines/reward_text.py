"""Turning text into a reward model's token ids, in the same way for training and for scoring."""

from copy import copy
from datetime import date
from functools import partial
from typing import Any, Self

from jinja2 import TemplateError

from ..core.prompts import Prompt, as_messages, as_text
from ..core.tokenizing import dated_template

Ids = tuple[int, ...]


class RewardEncoder:
    """Tokenizes a prompt and its completion in the format that a reward model expects."""

    def __init__(self, tokenizer: Any, context_length: int) -> None:
        self._tokenizer = tokenizer
        self._context = min(context_length, tokenizer.model_max_length)
        self._template: str | None = None

    def on(self, today: date) -> Self:
        """Return a copy whose chat template uses this date and does not read the clock."""
        dated = copy(self)
        dated._template = dated_template(self._tokenizer, today) if self._tokenizer.chat_template else None
        return dated

    def _as_chat(self, prompt: Prompt, completion: str) -> str:
        render = partial(self._tokenizer.apply_chat_template, tokenize=False, chat_template=self._template)
        try:
            return render([*as_messages(prompt), {"role": "assistant", "content": completion}])
        except TemplateError:  # gpt-oss's template rejects a reply that contains its channel tags.
            return render(as_messages(prompt), add_generation_prompt=True) + completion

    def limit(self, max_tokens: int) -> int:
        """Return the most tokens that are read: `max_tokens`, or the model's context if that is less."""
        return min(max_tokens, self._context)

    def encode(self, prompt: Prompt, completion: str, max_tokens: int) -> Ids:
        """Return the ids of the prompt and the completion, cut from the left if they are too long."""
        tokenizer = self._tokenizer
        tokenizer.truncation_side = "left"  # The answer is at the end.
        limit = {"truncation": True, "max_length": self.limit(max_tokens)}
        if tokenizer.chat_template:
            text = self._as_chat(prompt, completion)
            return tuple(tokenizer(text, add_special_tokens=False, **limit).input_ids)
        # An encoder model such as BERT has a format for two texts, and its classifiers were trained on it.
        texts = (
            [as_text(prompt), completion] if tokenizer.sep_token else [f"{as_text(prompt)}\n\n{completion}"]
        )
        return tuple(tokenizer(*texts, split_special_tokens=True, **limit).input_ids)
