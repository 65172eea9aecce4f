"""Attention over a prefix tree, inside any model that takes its attention from transformers' registry."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface

from grpo_flow.grpo_stages.engines.prefix_tree import PrefixTree

NAME = "grpo_flow_tree"
MIN_BLOCK = 128
BLOCKS_PER_PATH = 4  # Each block copies its ancestors' keys, so long paths get long blocks.
_VARIANTS = ("softcap", "sliding_window", "s_aux", "position_bias")

# (query [heads, tokens, width], key and value [key heads, tokens, width], scale) -> [tokens, heads, width]
Attend = Callable[[Tensor, Tensor, Tensor, float], Tensor]


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    attend = options.pop("attend", None)
    if attend is None:
        return AttentionInterface()["sdpa"](module, query, key, value, mask, **options)
    if variants := [name for name in _VARIANTS if options.get(name) is not None]:
        raise ValueError(f"its attention has {variants[0]}")
    # Under autocast, rotary embeddings leave queries and keys in float32.
    query, key = query[0].to(value.dtype), key[0].to(value.dtype)
    return attend(query, key, value[0], options.get("scaling") or query.shape[-1] ** -0.5)[None], None


AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, AttentionMaskInterface()["sdpa"])


def model_inputs(
    tokens: Sequence[int], positions: Sequence[int], attend: Attend, device: torch.device
) -> dict[str, Any]:
    return {
        "input_ids": torch.tensor([tokens], device=device),
        "position_ids": torch.tensor([positions], device=device),
        "attention_mask": torch.zeros(1, 1, 1, 1, device=device),  # Given one, the model builds none.
        "attend": attend,
    }


class TreeAttention:
    """Cuts the nodes into blocks, each of which attends to itself and to its first node's ancestors.

    In depth-first order those are all the ancestors that a block has outside itself. So time and memory
    follow nodes * depth, where one mask over the whole tree would take nodes squared.
    """

    def __init__(self, tree: PrefixTree, device: torch.device) -> None:
        ends = torch.tensor(tree.ends)
        nodes = torch.arange(len(ends))
        self._size = max(MIN_BLOCK, max(tree.positions) // BLOCKS_PER_PATH)
        keys, self.masks = [], []
        for block in nodes.split(self._size):
            first, queries = int(block[0]), block[:, None]
            keys.append(seen := torch.cat([(ends[:first] > first).nonzero()[:, 0], block]))
            visible = (seen <= queries) & (queries < ends[seen])  # [block, keys]: itself and its ancestors.
            self.masks.append(torch.where(visible, 0.0, -torch.inf).to(device))
        self.keys = torch.cat(keys).to(device)
        self._key_counts = list(map(len, keys))

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        # Key heads stand as the batch, and the query heads that share one as its heads, so none is copied.
        query = query.unflatten(0, (len(key), -1))
        keys, values = (
            each.transpose(0, 1).index_select(0, self.keys).split(self._key_counts) for each in (key, value)
        )
        outputs = []
        for block, *pair, mask in zip(query.split(self._size, 2), keys, values, self.masks, strict=True):
            key, value = (each.transpose(0, 1)[:, None].expand(-1, block.shape[1], -1, -1) for each in pair)
            output = functional.scaled_dot_product_attention(
                block, key, value, mask.to(block.dtype), scale=scale
            )
            outputs.append(output.permute(2, 0, 1, 3))
        return torch.cat(outputs).flatten(1, 2)
