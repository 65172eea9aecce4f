"""Splitting sequences into model inputs by a token budget, as prefix trees or padded rows."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..devices.compute import Compute
from ..devices.transfers import upload
from .packing import pack_trees
from .tree_attention import TreeAttention, model_inputs

# On a GPU, a tree is chosen if it has at most this share of the tokens that padded rows would have. A tree
# launches a few more kernels than padded rows with flash attention, and about twice as many in blocks.
MAX_TREE_SHARE = {"bfloat16": 0.9, "float32": 0.5}


class MicroBatch(NamedTuple):
    """The inputs of one forward pass, and where each sequence's tokens are in its output."""

    inputs: dict[str, Any]  # Keyword arguments of the model.
    paths: dict[int, Sequence[int]]  # Index of a sequence -> its tokens' places in the flattened output.


def split_by_padded_size(sizes: Sequence[int], token_budget: int) -> list[list[int]]:
    """Split the indices of `sizes`, longest first, into parts whose padded size fits the budget.

    A part's padded size is its count times its largest size. An item above the budget gets a part of its own.
    """
    parts: list[list[int]] = []
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        if not parts or (len(parts[-1]) + 1) * sizes[parts[-1][0]] > token_budget:
            parts.append([])
        parts[-1].append(index)
    return parts


def pad_right(sequences: Sequence[Sequence[int]], pad_id: int, device: torch.device) -> dict[str, Tensor]:
    """Return `input_ids` and `attention_mask`, each [rows, longest], with the padding on the right.

    The mask comes from the lengths, so the padding may be any token.
    """
    lengths = upload([len(sequence) for sequence in sequences], device)
    width = max(map(len, sequences))
    rows = [[*sequence, *[pad_id] * (width - len(sequence))] for sequence in sequences]
    mask = torch.arange(width, device=device) < lengths[:, None]
    return {"input_ids": upload(rows, device), "attention_mask": mask.long()}


def padded_batches(
    sequences: Sequence[Sequence[int]], token_budget: int, device: torch.device
) -> Iterator[MicroBatch]:
    """Yield micro-batches of right-padded rows, with the longest sequences first."""
    for part in split_by_padded_size([len(sequence) for sequence in sequences], token_budget):
        width = len(sequences[part[0]])
        inputs = pad_right([sequences[index] for index in part], 0, device)
        if device.type != "cpu":  # No token sees the padding after it, and a mask rules out flash attention.
            del inputs["attention_mask"]
        starts = {index: row * width for row, index in enumerate(part)}
        yield MicroBatch(inputs, {i: range(start, start + len(sequences[i])) for i, start in starts.items()})


def tree_batches(
    sequences: Sequence[Sequence[int]], token_budget: int, device: torch.device
) -> Iterator[MicroBatch]:
    """Yield micro-batches that each hold one prefix tree, laid out as a single row."""
    for tree in pack_trees(sequences, token_budget):
        inputs = model_inputs(tree.tokens, tree.positions, TreeAttention(tree, device), device)
        yield MicroBatch(inputs, dict(tree.paths))


def prefers_trees(sequences: Sequence[Sequence[int]], token_budget: int, compute: Compute) -> bool:
    """Whether to pack these sequences into trees, for a model that can take either those or padded rows."""
    if compute.batching != "auto":
        return compute.batching == "tree"
    if not compute.on_gpu:  # A CPU's time depends only on the tokens, and a tree never has more of them.
        return True
    sizes = list(map(len, sequences))
    padded = sum(len(part) * sizes[part[0]] for part in split_by_padded_size(sizes, token_budget))
    nodes = sum(len(tree.tokens) for tree in pack_trees(sequences, token_budget))
    return nodes <= MAX_TREE_SHARE[compute.precision] * padded
