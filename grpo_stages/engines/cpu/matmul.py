"""Linear layers through oneDNN, on CPUs where torch's default for float32, MKL, is slower.

In bfloat16 torch uses oneDNN itself, so only decoding changes, which gets packed weights.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

MIN_WEIGHTS = 2**16  # Below this, oneDNN's set-up for each new shape costs more than it saves.
HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
GRADIENT_ROWS = 4096  # Rows computed at a time, so that no second vocabulary-sized gradient exists.
_DECODING_ROWS = 16  # Only a hint for the packed layout.


def _product(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute rows @ weight.T + bias. `weight` may be a transposed view, or packed."""
    return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")


def has_onednn(precision: str) -> bool:
    """Return whether torch's oneDNN operators work here, with native instructions for bfloat16."""
    if not torch.backends.mkldnn.is_available():
        return False
    try:  # The operators are private, so another torch may lack them.
        packed = torch.ops.mkldnn._reorder_linear_weight(torch.eye(2), _DECODING_ROWS)
        is_native = precision == "float32" or torch.cpu._is_avx512_bf16_supported()
        return is_native and torch.equal(_product(torch.eye(2), packed), torch.eye(2))
    except (AttributeError, RuntimeError):
        return False


def _add_gradient(weight: Tensor, outputs: Tensor, inputs: Tensor) -> None:
    """Compute weight.grad += outputs @ inputs.

    Without AVX-512 this uses MKL, which with AVX2 is faster for this layout and adds in place.
    """
    if not HAS_AVX512:
        weight.grad = outputs @ inputs if weight.grad is None else weight.grad.addmm_(outputs, inputs)
        return
    is_first = weight.grad is None
    if is_first and len(weight) <= GRADIENT_ROWS:
        weight.grad = _product(outputs[None].contiguous()[0], inputs.t())
        return
    weight.grad = total = torch.empty_like(weight) if weight.grad is None else weight.grad
    for rows, part in zip(total.split(GRADIENT_ROWS), outputs.split(GRADIENT_ROWS), strict=True):
        # With a third dimension, torch transposes on all threads.
        (rows.copy_ if is_first else rows.add_)(_product(part[None].contiguous()[0], inputs.t()))


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, flipped: bool) -> Tensor:
        context.save_for_backward(inputs, weight)
        context.leaf, context.flipped = weight, flipped
        return _product(inputs, weight.t() if flipped else weight, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = context.saved_tensors
        for_inputs, for_weight, for_bias, _ = context.needs_input_grad
        outputs = gradient.reshape(-1, gradient.shape[-1]).contiguous()  # [tokens, out]
        if for_weight:
            # With gaps between the rows, as in the input of BERT's pooler, oneDNN is 300 times slower.
            rows = inputs.reshape(-1, inputs.shape[-1]).contiguous()
            _add_gradient(context.leaf, *((rows.t(), outputs) if context.flipped else (outputs.t(), rows)))
        backwards = weight if context.flipped else weight.t()
        to_inputs = _product(outputs, backwards).view(inputs.shape) if for_inputs else None
        return to_inputs, None, outputs.sum(0) if for_bias else None, None


class _OneDnnLayer(nn.Module):
    weight: Any
    bias: Any
    flipped = False  # Whether the weight is [in, out] and not [out, in].
    packed: Tensor | None = None

    def forward(self, input: Tensor) -> Tensor:
        """Apply the layer. While decoding, it uses the packed weights."""
        matrix = self.weight.t() if self.flipped else self.weight
        if self.packed is not None and input.numel():
            dtype = self.packed.dtype
            return _product(input.to(dtype), self.packed, None if self.bias is None else self.bias.to(dtype))
        if not input.numel() or matrix.dtype != torch.float32 or torch.is_autocast_enabled("cpu"):
            return nn.functional.linear(input, matrix, self.bias)
        if torch.is_grad_enabled():
            return _Linear.apply(input, self.weight, self.bias, self.flipped)
        return _product(input, matrix, self.bias)


class OneDnnLinear(_OneDnnLayer, nn.Linear):
    """An `nn.Linear` whose matrix products run on oneDNN."""


class OneDnnConv1D(_OneDnnLayer, Conv1D):
    """The same for `Conv1D`, which is GPT-2's linear layer."""

    flipped = True


REPLACEMENTS = {nn.Linear: OneDnnLinear, Conv1D: OneDnnConv1D}


def use_onednn(module: nn.Module) -> None:
    """Make each linear layer with at least `MIN_WEIGHTS` weights run on oneDNN, in place."""
    layer: Any
    for layer in module.modules():
        if type(layer) in REPLACEMENTS and layer.weight.numel() >= MIN_WEIGHTS:
            layer.__class__ = REPLACEMENTS[type(layer)]


@contextmanager
def packed_weights(module: nn.Module) -> Iterator[None]:
    """Hold a second copy of each `OneDnnLinear`'s weights, in the kernels' own layout, inside the context.

    This speeds up decoding, which makes many products with few rows each. A `Conv1D`'s weights are nearly
    as fast as they are, and slow to pack.
    """
    layers = [layer for layer in module.modules() if isinstance(layer, OneDnnLinear)]
    dtype = torch.bfloat16 if torch.is_autocast_enabled("cpu") else torch.float32
    try:
        for layer in layers:
            weight = layer.weight.detach().to(dtype)
            layer.packed = torch.ops.mkldnn._reorder_linear_weight(weight, _DECODING_ROWS)
        yield
    finally:
        for layer in layers:
            layer.packed = None
