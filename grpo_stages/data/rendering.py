"""From a prompt to the token ids that sampler, reference and learner all share."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from jinja2 import TemplateError

from grpo_flow.storage.errors import UserError, first_line

Messages = list[dict[str, Any]]
Prompt = str | Messages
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


def render(tokenizer: Any, prompt: Prompt, system_prompt: str | None) -> str:
    messages = as_messages(prompt)
    if system_prompt is not None and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": system_prompt}, *messages]
    if not tokenizer.chat_template:
        return as_text(messages)
    try:
        return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    except TemplateError as error:
        raise UserError(
            f"The model's chat template rejects a prompt with the roles {[m['role'] for m in messages]}: "
            f"{first_line(error)}. Change the messages, or data.system_prompt."
        ) from error


def encode(tokenizer: Any, rendered: Sequence[str]) -> list[list[int]]:
    # A chat template writes its own BOS, and the tokenizer would add a second.
    special = not tokenizer.chat_template
    return tokenizer(list(rendered), add_special_tokens=special, verbose=False).input_ids if rendered else []


def decode(tokenizer: Any, ids: Sequence[int]) -> str:
    """For rewards and for people. A model's vocabulary is often padded beyond its tokenizer's."""
    size = len(tokenizer)
    known = [token for token in ids if token < size]
    return tokenizer.decode(known, skip_special_tokens=True, clean_up_tokenization_spaces=False)
