"""Whether a model gives the same result on a prefix tree as on each sequence alone."""

from typing import Any

import torch
from torch import Tensor

from grpo_flow.grpo_stages.engines.micro_batches import tree_batches
from grpo_flow.grpo_stages.engines.output_head import OutputHead
from grpo_flow.storage.errors import first_line

_WINDOWS = ("sliding_window", "window_size", "attention_window_size", "attention_chunk_size")


def probe_tokens(head: OutputHead, rows: int, length: int) -> list[list[int]]:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(head.vocabulary_size, (rows, length), generator=generator).tolist()


def agree(actual: Tensor, expected: Tensor) -> bool:
    """Equal but for float32 rounding."""
    return bool((actual - expected).abs().max() <= 1e-4 * expected.abs().max())


@torch.no_grad()
def obstacle_to_trees(config: Any, head: OutputHead) -> str | None:
    # A tree's mask replaces the model's own, and no short probe would reach the edge of a window.
    settings = config.get_text_config().to_dict()
    if kinds := set(settings.get("layer_types") or ()) - {"full_attention"}:
        return f"it has {' and '.join(sorted(kinds))} layers"
    if settings.get("use_sliding_window") is not False and any(settings.get(key) for key in _WINDOWS):
        return "its attention has a window"

    stem, first, second = probe_tokens(head, 3, 12)
    sequences = [stem[:4] + first, stem[:4] + second, stem]
    (batch,) = tree_batches(sequences, 64, head.device)
    try:
        together = head.hidden_states(**batch.inputs, use_cache=False)[0][0]
    except (RuntimeError, ValueError, TypeError, IndexError, AssertionError) as error:
        return f"it rejects a tree's mask ({first_line(error)})"
    for index, sequence in enumerate(sequences):
        alone = head.hidden_states(input_ids=torch.tensor([sequence], device=head.device), use_cache=False)
        if not agree(together[list(batch.paths[index])], alone[0][0]):
            return "a tree changes its outputs"
    return None
