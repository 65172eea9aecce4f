"""Holding the weights that are never trained in bfloat16, which halves their memory.

Only the operands of matrix products are converted. Autocast rounds those in the same way at every use, so a
frozen copy of the policy still gives the policy's log-probs. The exception is the experts of a
mixture-of-experts model: autocast skips them, so their results differ by rounding. Embeddings and norms stay
in float32.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers.pytorch_utils import Conv1D


def _is_multiplied(layer: nn.Module, parameter: Tensor) -> bool:
    if parameter.ndim == 3:  # A mixture of experts keeps its matrices in one stack.
        return "Experts" in type(layer).__name__
    return parameter.ndim == 2 and isinstance(layer, nn.Linear | Conv1D)


def narrow_frozen_weights(module: nn.Module) -> None:
    """Convert the matrices that take no gradient to bfloat16, in place."""
    embeddings = {layer.weight for layer in module.modules() if isinstance(layer, nn.Embedding)}
    for layer in module.modules():
        for parameter in layer.parameters(recurse=False):
            is_frozen = not parameter.requires_grad and parameter not in embeddings
            if is_frozen and _is_multiplied(layer, parameter):
                parameter.data = parameter.data.bfloat16()


def _widened(value: Any) -> Any:
    is_narrow = isinstance(value, nn.Parameter) and value.dtype == torch.bfloat16
    return value.float() if is_narrow else value


class InFloat32(TorchFunctionMode):
    """A torch mode that converts each bfloat16 weight to float32 as it is used.

    The checks that compare a model's results closely run under it.
    """

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        return function(*map(_widened, arguments), **(keywords or {}))
