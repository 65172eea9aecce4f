"""How many tokens a model can take, going by its Hugging Face config."""

from typing import Any

_NO_LIMIT = 10**9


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
