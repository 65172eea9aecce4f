"""The one way from text to a reward model's ids, for training and for scoring."""

from copy import copy
from datetime import date
from functools import partial
from typing import Any, Self

from jinja2 import TemplateError

from ..core.prompts import Prompt, as_messages, as_text
from ..core.tokenizing import dated_template

Ids = tuple[int, ...]


class RewardEncoder:
    def __init__(self, tokenizer: Any, context_length: int) -> None:
        self._tokenizer = tokenizer
        self._context = min(context_length, tokenizer.model_max_length)
        self._template: str | None = None

    def on(self, today: date) -> Self:
        """The same encoder with a fixed date, for a chat template that would read the clock."""
        dated = copy(self)
        dated._template = dated_template(self._tokenizer, today) if self._tokenizer.chat_template else None
        return dated

    def _as_chat(self, prompt: Prompt, completion: str) -> str:
        render = partial(self._tokenizer.apply_chat_template, tokenize=False, chat_template=self._template)
        try:
            return render([*as_messages(prompt), {"role": "assistant", "content": completion}])
        except TemplateError:  # As gpt-oss's does for a reply with its channels' tags.
            return render(as_messages(prompt), add_generation_prompt=True) + completion

    def encode(self, prompt: Prompt, completion: str, max_tokens: int) -> Ids:
        tokenizer = self._tokenizer
        tokenizer.truncation_side = "left"  # The answer is at the end.
        limit = {"truncation": True, "max_length": min(max_tokens, self._context)}
        if tokenizer.chat_template:
            text = self._as_chat(prompt, completion)
            return tuple(tokenizer(text, add_special_tokens=False, **limit).input_ids)
        # An encoder has a format for two texts, which is what its classifiers were trained on.
        texts = (
            [as_text(prompt), completion] if tokenizer.sep_token else [f"{as_text(prompt)}\n\n{completion}"]
        )
        return tuple(tokenizer(*texts, split_special_tokens=True, **limit).input_ids)
