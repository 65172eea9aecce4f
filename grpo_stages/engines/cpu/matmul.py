"""Float32 linear layers through oneDNN, on CPUs where torch's default, MKL, runs at half speed."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

MIN_WEIGHTS = 2**16  # Below this, oneDNN's set-up for each new shape costs more than it saves.
HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
GRADIENT_ROWS = 4096  # Rows computed at a time, so that no second vocabulary-sized gradient exists.
_DECODING_ROWS = 16  # Only a hint for the packed layout.


def _product(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute rows @ weight.T + bias. `weight` may be a transposed view, or packed."""
    return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")


def suits_onednn(processor: str) -> bool:
    """Return whether to use oneDNN: the processor is AMD's, and torch's oneDNN operators work.

    The choice never depends on a timing, which could come out differently on resume and change the rounding.
    """
    if "AMD" not in processor or not torch.backends.mkldnn.is_available():
        return False
    try:  # The operators are private, so another torch may lack them.
        packed = torch.ops.mkldnn._reorder_linear_weight(torch.eye(2), _DECODING_ROWS)
        return torch.equal(_product(torch.eye(2), packed), torch.eye(2))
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
    weight.grad = total = torch.empty_like(weight) if weight.grad is None else weight.grad
    for rows, part in zip(total.split(GRADIENT_ROWS), outputs.split(GRADIENT_ROWS), strict=True):
        # With a third dimension, torch transposes on all threads.
        (rows.copy_ if is_first else rows.add_)(_product(part[None].contiguous()[0], inputs.t()))


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(inputs, weight)
        context.leaf = weight
        return _product(inputs, weight, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = context.saved_tensors
        for_inputs, for_weight, for_bias = context.needs_input_grad
        outputs = gradient.reshape(-1, weight.shape[0]).contiguous()  # [tokens, out]
        if for_weight:
            _add_gradient(context.leaf, outputs.t(), inputs.reshape(-1, weight.shape[1]))
        to_inputs = _product(outputs, weight.t()).view(inputs.shape) if for_inputs else None
        return to_inputs, None, outputs.sum(0) if for_bias else None


class OneDnnLinear(nn.Linear):
    """An `nn.Linear` whose matrix products run on oneDNN."""

    packed: Tensor | None = None

    def forward(self, input: Tensor) -> Tensor:
        """Apply the layer. Without gradients, it uses the packed weights if there are any."""
        if not input.numel():
            return super().forward(input)
        if torch.is_grad_enabled():
            return _Linear.apply(input, self.weight, self.bias)
        return _product(input, self.weight if self.packed is None else self.packed, self.bias)


def use_onednn(module: nn.Module) -> None:
    """Turn each `nn.Linear` with at least `MIN_WEIGHTS` weights into a `OneDnnLinear`, in place."""
    for layer in module.modules():
        if type(layer) is nn.Linear and layer.weight.numel() >= MIN_WEIGHTS:
            layer.__class__ = OneDnnLinear


@contextmanager
def packed_weights(module: nn.Module) -> Iterator[None]:
    """Hold a second copy of each oneDNN layer's weights, in the kernels' own layout, inside the context.

    This speeds up decoding, which makes many products with few rows each.
    """
    layers = [layer for layer in module.modules() if isinstance(layer, OneDnnLinear)]
    try:
        for layer in layers:
            layer.packed = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), _DECODING_ROWS)
        yield
    finally:
        for layer in layers:
            layer.packed = None
