"""A model's weights as a stream of whole tensors, of which only a layer's worth exists at a time."""

import re
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from ..devices.ranks import whole

Weights = Iterable[tuple[str, Tensor]]


def gathered(weights: Weights) -> Iterator[tuple[str, Tensor]]:
    """Yield each weight as a full tensor. If the weights are sharded, every rank must read the stream."""
    return ((name, whole(tensor.detach())) for name, tensor in weights)


def _layer_of(weight: tuple[str, Tensor]) -> str:
    return found[0] if (found := re.match(r".*?\.\d+\.", weight[0])) else weight[0]


def as_in_checkpoints(module: Any, weights: Weights) -> Iterator[tuple[str, Tensor]]:
    """Yield the weights with the names and layout that they have in checkpoint files.

    Transformers renames, splits and fuses some weights as it loads them. This undoes that, layer by layer.
    """
    for _, layer in groupby(weights, _layer_of):
        yield from revert_weight_conversion(module, dict(layer)).items()


def cast_matrices(weights: Weights, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
    """Cast the floating-point matrices to `dtype`, and leave the other tensors as they are.

    Vectors are small, and a sampler keeps some of them in float32, such as a router's bias.
    """
    for name, tensor in weights:
        yield name, tensor.to(dtype) if tensor.is_floating_point() and tensor.ndim > 1 else tensor


def in_pieces(weights: Weights, max_bytes: int) -> Iterator[dict[str, Tensor]]:
    """Group the weights into dicts of at most `max_bytes`. A larger tensor gets a dict of its own."""
    piece: dict[str, Tensor] = {}
    size = 0
    for name, tensor in weights:
        tensor_bytes = tensor.numel() * tensor.element_size()
        if piece and size + tensor_bytes > max_bytes:
            yield piece
            piece, size = {}, 0
        piece[name] = tensor
        size += tensor_bytes
    if piece:
        yield piece
