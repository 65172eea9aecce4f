"""From a prompt to the token ids that sampler, reference and learner all share."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from functools import cached_property, lru_cache
from typing import Any, Self

from jinja2 import TemplateError

from grpo_flow.grpo_stages.config import Data
from grpo_flow.storage.errors import UserError, first_line

Messages = list[dict[str, Any]]
Prompt = str | Messages
_TODAY = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")
_NO_LIMIT = 10**9


def stored_prompt(row: Mapping[str, Any]) -> Prompt:
    """The prompt of a row of a prompts table."""
    return json.loads(row["prompt"]) if row["is_chat"] else row["prompt"]


def as_messages(prompt: Prompt) -> Messages:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def as_text(prompt: Prompt) -> str:
    return "\n\n".join(message["content"] for message in as_messages(prompt))


def longrope_limit(model_config: Any) -> int | None:
    """The context beyond which LongRoPE changes its scale, for a model that has it.

    Transformers changes it for a whole batch, by its longest sequence, and vLLM for a whole engine. So past
    this length a token has no log-prob of its own, on which the learner and the sampler could agree.
    """
    shape = model_config.get_text_config()
    rope = getattr(shape, "rope_parameters", None) or {}
    if rope.get("rope_type") != "longrope":
        return None
    return rope.get("original_max_position_embeddings") or shape.original_max_position_embeddings


def context_length(model_config: Any) -> int:
    """The most tokens that a prompt and its output may have together."""
    declared = getattr(model_config.get_text_config(), "max_position_embeddings", None)
    return longrope_limit(model_config) or declared or _NO_LIMIT


def prompt_id(prompt: Prompt) -> str:
    """The same for text and for one user message, and whatever the white space."""
    turns = (f"{message['role']}\0{' '.join(message['content'].split())}" for message in as_messages(prompt))
    return hashlib.sha256("\0".join(turns).encode()).hexdigest()[:16]


def dated_template(tokenizer: Any, today: date) -> str:
    """The chat template with this date written in, where it would read the clock."""
    return _TODAY.sub(lambda call: json.dumps(today.strftime(call[2])), tokenizer.get_chat_template())


@dataclass(frozen=True)
class Renderer:
    tokenizer: Any
    system_prompt: str | None
    chat_template: bool  # Whether plain-text prompts go through it. Messages always do.
    today: date  # Some templates write the date, which must not move during a run.
    variables: Mapping[str, Any] = field(default_factory=dict)  # Options of the template.

    @classmethod
    def of(cls, tokenizer: Any, data: Data, today: date) -> Self:
        return cls(tokenizer, data.system_prompt, data.chat_template, today, data.chat_template_kwargs)

    def unread_variables(self) -> Iterator[str]:
        """A warning for each option that the chat template never reads, as after a slip of the pen."""
        template = self.tokenizer.get_chat_template() if self.tokenizer.chat_template else ""
        for name in self.variables:
            if not re.search(rf"\b{re.escape(name)}\b", template):
                yield f"data.chat_template_kwargs has `{name}`, which no chat template of this model reads."

    @cached_property
    def _template(self) -> str:
        return dated_template(self.tokenizer, self.today)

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
                chat_template=self._template,
                **self.variables,
            )
        except (TemplateError, ValueError, TypeError) as error:
            raise UserError(
                f"The model's chat template rejects a prompt with the roles {[m['role'] for m in messages]}: "
                f"{first_line(error)}. Change the messages, data.system_prompt or data.chat_template_kwargs."
            ) from error

    def ids(self, prompt: Prompt) -> list[int]:
        # A chat template writes its own BOS, and the tokenizer would add a second.
        special = not self._is_templated(prompt)
        return self.tokenizer(self.text(prompt), add_special_tokens=special, verbose=False).input_ids


@lru_cache(maxsize=1)  # Some tokenizers count their vocabulary afresh each time.
def _vocabulary(tokenizer: Any) -> tuple[int, set[int | None]]:
    """Its size, and the ids that mark a sequence's edges and never say anything."""
    return len(tokenizer), {getattr(tokenizer, f"{role}_token_id") for role in ("bos", "eos", "pad", "unk")}


def decode(tokenizer: Any, ids: Sequence[int], keeps_special: bool = True) -> str:
    """The text for rewards and for people. It keeps special tokens, which tags such as <think> may be."""
    size, silent = _vocabulary(tokenizer)  # A model's vocabulary is often padded beyond its tokenizer's.
    known = [token for token in ids if token < size and not (keeps_special and token in silent)]
    return tokenizer.decode(known, skip_special_tokens=not keeps_special, clean_up_tokenization_spaces=False)
