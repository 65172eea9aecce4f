"""Attention over a prefix tree, inside any model that takes its attention from transformers' registry."""

import inspect
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface, AttentionMaskInterface

from ....storage.errors import first_line
from ...core.log import log
from ..devices.transfers import upload
from .packing import PrefixTree, pack_trees

NAME = "grpo_flow_tree"
MIN_BLOCK = 128
BLOCKS_PER_PATH = 4  # Each block copies its ancestors' keys, so long paths get long blocks.
VARLEN_DTYPES = (torch.bfloat16,)  # Flash attention has no float32.
MAX_KEY_COPIES = 8  # Per node. Beyond it, one call would hold too many copies of a long shared prompt.
# Older versions of torch take fewer key heads than query heads without being told.
_SHARED_HEADS: dict[str, Any] = (
    {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}
)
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
    tokens: Sequence[int] | Tensor, positions: Sequence[int] | Tensor, attend: Attend, device: torch.device
) -> dict[str, Any]:
    """Return the keyword arguments that run a model on one row of tokens, with `attend` as its attention."""
    return {
        "input_ids": upload(tokens, device)[None],
        "position_ids": upload(positions, device)[None],
        "attention_mask": torch.zeros(1, 1, 1, 1, device=device),  # It stops the model from building one.
        "attend": attend,
    }


class BlockAttention:
    """Tree attention in blocks of nodes, each of which attends to itself and to its first node's ancestors.

    In depth-first order those are all the ancestors that a block has outside itself. So time and memory grow
    with nodes * depth, where one mask over the whole tree would take nodes squared.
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
            self.masks.append(upload(torch.where(visible, 0.0, -torch.inf), device, torch.float32))
        self.keys = upload(torch.cat(keys), device)
        self._key_counts = list(map(len, keys))

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Attend with one SDPA call for each block. The shapes are those of `Attend`."""
        # Key heads form the batch dimension, each with its query heads, so that no key head is copied.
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


def _branches(tree: PrefixTree) -> list[tuple[int, list[int]]]:
    """List each sequence that added nodes, as (how many it added, its path). The new nodes end the path."""
    branches, covered = [], 0
    for path in tree.paths.values():
        if path[-1] >= covered:
            branches.append((path[-1] + 1 - covered, path))
            covered = path[-1] + 1
    return branches


class VarlenAttention:
    """One call of flash attention, in which each branch is a sequence whose keys are its whole path.

    Where a sequence has more keys than queries, the causal mask lines up their ends.
    """

    def __init__(self, tree: PrefixTree, device: torch.device) -> None:
        counts, paths = zip(*_branches(tree), strict=True)
        lengths = list(map(len, paths))
        self._keys = upload([node for path in paths for node in path], device)
        self._starts = [upload([0, *accumulate(sizes)], device, torch.int32) for sizes in (counts, lengths)]
        self._longest = max(counts), max(lengths)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Attend with one flash-attention call for the whole tree. The shapes are those of `Attend`."""
        both = torch.cat([key.transpose(0, 1), value.transpose(0, 1)], 1)  # [nodes, 2 * key heads, width]
        if both.requires_grad:  # The gradients of a shared node's copies then add up in float32.
            both = both.float()
        key, value = both.index_select(0, self._keys).to(query.dtype).chunk(2, 1)
        query, (query_starts, key_starts) = query.transpose(0, 1), self._starts
        options: dict[str, Any] = {"scale": scale, "window_size": (-1, 0), **_SHARED_HEADS}
        output = varlen_attn(query, key, value, query_starts, key_starts, *self._longest, **options)
        assert isinstance(output, Tensor)
        return output


@cache
@torch.no_grad()
def _varlen_works(device: torch.device, dtype: torch.dtype, *shapes: tuple[int, int]) -> bool:
    """Whether this device's kernel agrees with the blocks, for these (heads, width) of the three inputs."""
    (tree,) = pack_trees([[0, 1, 2, 3], [0, 1, 4, 5, 6], [7, 8]], 16)
    generator, nodes = torch.Generator().manual_seed(0), len(tree.tokens)
    query, key, value = (
        upload(torch.randn(heads, nodes, width, generator=generator), device, dtype)
        for heads, width in shapes
    )
    scale = query.shape[2] ** -0.5
    try:
        actual = VarlenAttention(tree, device)(query, key, value, scale)
        if (actual - BlockAttention(tree, device)(query, key, value, scale)).abs().max() < 0.1:
            return True
        reason = "it gives another result"
    except (RuntimeError, ValueError) as error:
        reason = first_line(error)
    log.info(
        "Prefix trees take several attention calls a layer, since flash attention fails here: %s", reason
    )
    return False


class TreeAttention:
    """Attention over a tree: one call on a GPU where that works, and otherwise a call for each block."""

    def __init__(self, tree: PrefixTree, device: torch.device) -> None:
        self._tree = tree
        self._device = device
        copies = sum(len(path) for _, path in _branches(tree))
        self._suits_varlen = device.type != "cpu" and copies <= MAX_KEY_COPIES * len(tree.tokens)

    @cached_property
    def _blocks(self) -> Attend:
        return BlockAttention(self._tree, self._device)

    @cached_property
    def _varlen(self) -> Attend:
        return VarlenAttention(self._tree, self._device)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Attend with flash attention if it suits the tree, the dtype and the device, or else in blocks."""
        shapes = ((each.shape[0], each.shape[2]) for each in (query, key, value))
        may_be_varlen = self._suits_varlen and query.dtype in VARLEN_DTYPES
        is_varlen = may_be_varlen and _varlen_works(self._device, query.dtype, *shapes)
        return (self._varlen if is_varlen else self._blocks)(query, key, value, scale)
