"""The one way from text to a reward model's ids, for training and for scoring."""

from typing import Any

from grpo_flow.grpo_stages.data.rendering import Prompt, as_messages, as_text

Ids = tuple[int, ...]


class RewardEncoder:
    def __init__(self, tokenizer: Any, context_length: int) -> None:
        self._tokenizer = tokenizer
        self._context = min(context_length, tokenizer.model_max_length)

    def encode(self, prompt: Prompt, completion: str, max_tokens: int) -> Ids:
        tokenizer = self._tokenizer
        tokenizer.truncation_side = "left"  # The answer is at the end.
        limit = {"truncation": True, "max_length": min(max_tokens, self._context)}
        if tokenizer.chat_template:
            messages = [*as_messages(prompt), {"role": "assistant", "content": completion}]
            text = tokenizer.apply_chat_template(messages, tokenize=False)
            return tuple(tokenizer(text, add_special_tokens=False, **limit).input_ids)
        # An encoder has a format for two texts, which is what its classifiers were trained on.
        texts = (
            [as_text(prompt), completion] if tokenizer.sep_token else [f"{as_text(prompt)}\n\n{completion}"]
        )
        return tuple(tokenizer(*texts, split_special_tokens=True, **limit).input_ids)
