"""The matrix products of SmolLM2-135M on this CPU, by back end and precision.

    python benchmarks/matmul_choices.py

Decoding multiplies 32 rows for each token, and a pass over a batch about 800. Weights change at every step,
so a sampler must prepare them again each time.
"""

import time
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

LAYER = [(576, 576), (192, 576), (192, 576), (576, 576), (1536, 576), (1536, 576), (576, 1536)]
SHAPES = [*LAYER * 30, (49152, 576)]


def onednn(rows: Tensor, weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(rows, weight, None, "none", [], "")


def packed(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight, 16)


def quantized(weight: Tensor) -> Any:
    scales, zeros = (weight.abs().amax(1) / 127).double(), torch.zeros(len(weight), dtype=torch.long)
    return torch.ops.quantized.linear_prepack(
        torch.quantize_per_channel(weight, scales, zeros, 0, torch.qint8)
    )


# Name -> how a weight is prepared, the product, and the type of its rows.
CHOICES: dict[str, tuple[Callable[..., Any], Callable[..., Tensor], torch.dtype]] = {
    "float32, torch's default": (Tensor.detach, torch.nn.functional.linear, torch.float32),
    "float32, oneDNN": (Tensor.detach, onednn, torch.float32),
    "float32, oneDNN, packed": (packed, onednn, torch.float32),
    "bfloat16, torch's default": (Tensor.bfloat16, torch.nn.functional.linear, torch.bfloat16),
    "bfloat16, oneDNN, packed": (lambda weight: packed(weight.bfloat16()), onednn, torch.bfloat16),
    "int8": (quantized, torch.ops.quantized.linear_dynamic, torch.float32),
}


def milliseconds(function: Callable[..., Any], *columns: list[Any]) -> str:
    """Return the least time of three, for one call on each layer."""
    times = []
    for _ in range(3):
        began = time.perf_counter()
        list(map(function, *columns))
        times.append(time.perf_counter() - began)
    return f"{1000 * min(times):,.0f}"


if __name__ == "__main__":
    warnings.simplefilter("ignore", UserWarning)  # Torch has deprecated its quantized tensors.
    weights = [torch.randn(shape) for shape in SHAPES]
    print("| milliseconds | preparing the weights | 32 rows | 800 rows |", "| --- " * 4 + "|", sep="\n")
    for name, (prepare, product, dtype) in CHOICES.items():
        cells, ready = [name, milliseconds(prepare, weights)], list(map(prepare, weights))
        for rows in (32, 800):
            inputs = {width: torch.randn(rows, width, dtype=dtype) for _, width in SHAPES}
            cells.append(milliseconds(product, [inputs[width] for _, width in SHAPES], ready))
        print(f"| {' | '.join(cells)} |", flush=True)
