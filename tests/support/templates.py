"""Tokenizers with chat templates and special tokens like those of today's models."""

from importlib import resources

import pytest

from grpo_flow.grpo_stages.engines.models.scratch_model import make_tokenizer

TAGS = ["<think>", "</think>", "<answer>", "</answer>"]
TEMPLATE = (
    "{{ strftime_now('%d %b %Y') }}{% for m in messages %}{{ m.content }} {% endfor %}"
    "{% if enable_thinking is defined and not enable_thinking %}<think></think>{% endif %}"
)


def tokenizer_with(special_tokens, template=TEMPLATE):
    tokenizer = make_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": special_tokens})
    tokenizer.chat_template = template
    return tokenizer


def real_template(name):
    return (resources.files(pytest.importorskip("trl")) / f"chat_templates/{name}.jinja").read_text()
