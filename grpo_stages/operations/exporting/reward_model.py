"""Exporting a run's reward model as a sequence classifier, with a card that says how to use it."""

from pathlib import Path
from typing import Any

from ....storage import Artifact, RunFolder, UserError
from ...core.context_length import context_length
from ...core.tokenizing import dated_template
from ...stages.pinned import PinnedInputs
from .model_card import history

_AS_CHAT = """\
    messages = [{{"role": "user", "content": prompt}}] if isinstance(prompt, str) else prompt
    messages = [*messages, {{"role": "assistant", "content": completion}}]
    text = tokenizer.apply_chat_template(messages, tokenize=False)
    inputs = tokenizer(text, add_special_tokens=False, **LIMIT)"""
_AS_TEXT = """\
    if not isinstance(prompt, str):
        prompt = "\\n\\n".join(message["content"] for message in prompt)
    inputs = tokenizer({texts}, split_special_tokens=True, **LIMIT)"""
_CARD = """\
---
library_name: transformers
pipeline_tag: text-classification
tags: [reward-model, grpo-flow]
---

# Reward model

This model scores {what}. A higher score is better. {meaning}

grpo-flow trained it up to `{address}` of its run, most recently on {examples} examples. {quality}

## Input format

It reads {form}. An input of more than {limit} tokens loses its start.

```python
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

FOLDER = "."  # The folder that holds this file.
LIMIT = {{"truncation": True, "max_length": {limit}}}
tokenizer = AutoTokenizer.from_pretrained(FOLDER, truncation_side="left")
model = AutoModelForSequenceClassification.from_pretrained(FOLDER).eval()


@torch.no_grad()
def score(prompt, completion):
{encoding}
    logits = model(**{{name: torch.tensor([ids]) for name, ids in inputs.items()}}).logits[0]
    return {result}
```
{padding}"""
_PADDING = """
The model scores the last token, so it declares no padding token, and takes one input at a time. For batches,
set `model.config.pad_token_id` to a token that ends no input, and pad with it on the right.
"""


def newest_reward_model(folder: RunFolder, at: Artifact | None) -> Artifact:
    """Return the last reward model that took over, by the stage `at` or else in the whole run."""
    models = [each for each in folder.artifacts("reward_train") if each.has_folder("reward_model")]
    if models := [each for each in models if at is None or each.address.order <= at.address.order]:
        return models[-1]
    raise UserError(
        f"{folder} has no reward model{f' by {at.address}' if at else ''}. "
        "A run trains one in round 0, if its config has a `reward_model` section."
    )


def _input_format(tokenizer: Any) -> tuple[str, str]:
    """Return the words and the code that say what `RewardEncoder` does with this tokenizer."""
    if tokenizer.chat_template:
        return (
            "the conversation in its chat template, with the completion as the last turn",
            _AS_CHAT.format(),
        )
    if tokenizer.sep_token:
        return "the prompt and the completion as a pair of texts", _AS_TEXT.format(texts="prompt, completion")
    return "the prompt, a blank line and the completion", _AS_TEXT.format(
        texts='f"{prompt}\\n\\n{completion}"'
    )


def _card(trained: Artifact, tokenizer: Any, limit: int, classes: int, rewarded: int, is_causal: bool) -> str:
    settings, summary = trained.manifest.settings, trained.summary
    form, encoding = _input_format(tokenizer)
    others = [index for index in range(classes) if index != rewarded]
    measured = (
        f"Its AUC on {summary['heldout_rollouts']} held-out labels was {summary['auc_after'] or 0:.2f}."
    )
    return _CARD.format(
        what="a completion up to the end of a reasoning step"
        if settings["step_delimiter"]
        else "a completion",
        meaning="The sigmoid of the score estimates the judge's label."
        if settings["loss"] == "pointwise"
        else "Only the scores of completions of the same prompt can be compared.",
        address=trained.address,
        examples=summary["examples"],
        quality="It was not measured." if summary["auc_after"] is None else measured,
        form=form,
        limit=limit,
        encoding=encoding,
        result=f"(logits[{rewarded}] - logits[{others}].logsumexp(0)).item()"
        if others
        else "logits[0].item()",
        padding=_PADDING * is_causal,
    )


def write_reward_model(folder: RunFolder, trained: Artifact, target: Path) -> None:
    """Write a reward model, with any adapters merged, its tokenizer and its card."""
    from ...engines.models.loading import load_tokenizer, quiet_transformers
    from ...engines.reward_text import RewardEncoder
    from ...execution.model_specs import ModelSpecs

    spec = ModelSpecs(folder).reward_model(trained)
    module, tokenizer = spec.merged(), load_tokenizer(spec.tokenizer)
    limit = RewardEncoder(tokenizer, context_length(module.config)).limit(
        trained.manifest.settings["max_tokens"]
    )
    tokenizer.truncation_side, tokenizer.model_max_length = "left", limit
    if tokenizer.chat_template:
        tokenizer.chat_template = dated_template(tokenizer, PinnedInputs(folder).today())
    if is_causal := hasattr(module, "score"):
        # Transformers would skip a last token that is also the padding token, as an EOS often is.
        module.config.get_text_config().pad_token_id = None
    with quiet_transformers():
        module.save_pretrained(target)
        tokenizer.save_pretrained(target)
    card = _card(trained, tokenizer, limit, module.config.num_labels, spec.rewarded_class, is_causal)
    (target / "README.md").write_text(f"{card}\n{history(folder, trained)}", encoding="utf-8")
