"""From a prompt to the token ids that sampler, reference and learner all share."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from functools import cached_property, lru_cache
from typing import Any

from jinja2 import TemplateError

from grpo_flow.storage.errors import UserError, first_line

Messages = list[dict[str, Any]]
Prompt = str | Messages
_TODAY = re.compile(r"""strftime_now\((['"])(.*?)\1\)""")
_NO_LIMIT = 10**9


def stored_prompt(row: Mapping[str, Any]) -> Prompt:
    """The prompt of a row of a prompts table."""
    return json.loads(row["prompt"]) if row["is_chat"] else row["prompt"]


def as_messages(prompt: Prompt) -> Messages:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def as_text(prompt: Prompt) -> str:
    return "\n\n".join(message["content"] for message in as_messages(prompt))


def context_length(model_config: Any) -> int:
    return getattr(model_config.get_text_config(), "max_position_embeddings", None) or _NO_LIMIT


def prompt_id(prompt: Prompt) -> str:
    """The same for text and for one user message, and whatever the white space."""
    turns = (f"{message['role']}\0{' '.join(message['content'].split())}" for message in as_messages(prompt))
    return hashlib.sha256("\0".join(turns).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class Renderer:
    tokenizer: Any
    system_prompt: str | None
    chat_template: bool  # Whether plain-text prompts go through it. Messages always do.
    today: date  # Some templates write the date, which must not move during a run.

    @cached_property
    def _dated_template(self) -> str:
        template = self.tokenizer.get_chat_template()
        return _TODAY.sub(lambda call: json.dumps(self.today.strftime(call[2])), template)

    def _is_templated(self, prompt: Prompt) -> bool:
        return bool(self.tokenizer.chat_template) and (self.chat_template or not isinstance(prompt, str))

    def text(self, prompt: Prompt) -> str:
        messages = as_messages(prompt)
        if self.system_prompt is not None and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": self.system_prompt}, *messages]
        if not self._is_templated(prompt):
            return as_text(messages)
        is_begun = messages[-1]["role"] == "assistant"
        try:
            return self.tokenizer.apply_chat_template(
                messages,
                tokenize=False,
                add_generation_prompt=not is_begun,
                continue_final_message=is_begun,
                chat_template=self._dated_template,
            )
        except (TemplateError, ValueError) as error:
            raise UserError(
                f"The model's chat template rejects a prompt with the roles {[m['role'] for m in messages]}: "
                f"{first_line(error)}. Change the messages, or data.system_prompt."
            ) from error

    def ids(self, prompt: Prompt) -> list[int]:
        # A chat template writes its own BOS, and the tokenizer would add a second.
        special = not self._is_templated(prompt)
        return self.tokenizer(self.text(prompt), add_special_tokens=special, verbose=False).input_ids


_vocabulary_size = lru_cache(maxsize=1)(len)  # Some tokenizers count it afresh each time.


def decode(tokenizer: Any, ids: Sequence[int]) -> str:
    """For rewards and for people. A model's vocabulary is often padded beyond its tokenizer's."""
    size = _vocabulary_size(tokenizer)
    known = [token for token in ids if token < size]
    return tokenizer.decode(known, skip_special_tokens=True, clean_up_tokenization_spaces=False)
