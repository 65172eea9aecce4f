"""Whether a model gives the same result on a prefix tree as on each sequence alone."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ....storage.errors import first_line
from . import tree_attention
from .micro_batches import tree_batches

_WINDOWS = ("sliding_window", "window_size", "attention_window_size", "attention_chunk_size")
PROBE_ERRORS = (RuntimeError, ValueError, TypeError, IndexError, AttributeError, AssertionError)


def probe_tokens(module: Any, rows: int, length: int) -> list[list[int]]:
    """Return random token ids, [rows, length], for testing a model. They are the same on every call."""
    generator = torch.Generator().manual_seed(0)
    return torch.randint(
        module.config.get_text_config().vocab_size, (rows, length), generator=generator
    ).tolist()


def agree(actual: Tensor, expected: Tensor) -> bool:
    """Return whether two tensors are equal apart from float32 rounding."""
    return bool((actual - expected).abs().max() <= 1e-4 * expected.abs().max())


def _declared_obstacle(module: Any) -> str | None:
    # A tree's attention replaces the model's own, and no short probe would reach the edge of a window.
    settings = module.config.get_text_config().to_dict()
    if kinds := set(settings.get("layer_types") or ()) - {"full_attention"}:
        return f"it has {' and '.join(sorted(kinds))} layers"
    if settings.get("use_sliding_window") is not False and any(settings.get(key) for key in _WINDOWS):
        return "its attention has a window"
    if module.config._attn_implementation != "sdpa" or not module._can_set_attn_implementation():
        return "its attention cannot be replaced"
    return None


@torch.no_grad()
def enable_trees(module: Any, hidden_states: Callable[..., Tensor]) -> str | None:
    """Switch the model to tree attention and return None, or leave it as it is and return the reason."""
    if obstacle := _declared_obstacle(module):
        return obstacle
    stem, first, second = probe_tokens(module, 3, 12)
    sequences = [stem[:4] + first, stem[:4] + second, stem]
    alone = [hidden_states(input_ids=torch.tensor([each], device=module.device))[0] for each in sequences]
    (batch,) = tree_batches(sequences, 64, module.device)
    module.set_attn_implementation(tree_attention.NAME)
    try:
        together = hidden_states(**batch.inputs)[0]
        if all(agree(together[list(batch.paths[index])], each) for index, each in enumerate(alone)):
            return None
        obstacle = "a tree changes its outputs"
    except PROBE_ERRORS as error:
        obstacle = f"it rejects a tree ({first_line(error)})"
    module.set_attn_implementation("sdpa")
    return obstacle
