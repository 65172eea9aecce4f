"""How many tokens a model can take, according to its Hugging Face config."""

from typing import Any

_NO_LIMIT = 10**9


def longrope_limit(model_config: Any) -> int | None:
    """Return the length beyond which LongRoPE changes its scale, or None for a model without LongRoPE.

    Transformers changes the scale for a whole batch, by its longest sequence, and vLLM for a whole engine.
    Past this length a token's log-prob depends on the batch, so the learner and the sampler cannot agree.
    """
    shape = model_config.get_text_config()
    rope = getattr(shape, "rope_parameters", None) or {}
    if rope.get("rope_type") != "longrope":
        return None
    return rope.get("original_max_position_embeddings") or shape.original_max_position_embeddings


def context_length(model_config: Any) -> int:
    """Return the most tokens that a prompt and its rollout may have together."""
    declared = getattr(model_config.get_text_config(), "max_position_embeddings", None)
    return longrope_limit(model_config) or declared or _NO_LIMIT
