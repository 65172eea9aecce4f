"""Where and in what precision models run."""

import os
import platform
import re
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, Self

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from ....storage.errors import UserError
from ..cpu.matmul import HAS_AVX512, REPLACEMENTS, has_onednn, use_onednn
from ..options import LearnerOptions
from .frozen_weights import InFloat32, narrow_frozen_weights


@cache
def _processor() -> str:
    """Return the CPU's model and its instruction set, since BLAS picks kernels by both."""
    try:
        fields = dict(
            re.findall(r"(?m)^(model name|cpu family|model)\s*: (.*)", Path("/proc/cpuinfo").read_text())
        )
    except OSError:
        fields = {}
    name = fields.pop("model name", platform.processor() or platform.machine())
    return " ".join([name, *fields.values(), torch.backends.cpu.get_cpu_capability()])


@dataclass(frozen=True)
class Compute:
    """The device, the precision and the kernel choices with which a process runs its models.

    `precision` is that of the matrix products. Weights that are trained are always float32.
    """

    device: torch.device
    precision: str = "float32"
    activation_checkpointing: bool = False
    deterministic: bool = True
    onednn: bool = False
    offload: bool = False
    batching: str = "auto"

    @classmethod
    def choose(cls, settings: LearnerOptions) -> Self:
        """Resolve the settings, including `auto`, for the hardware that this process sees."""
        if settings.device == "cuda" and not torch.cuda.is_available():
            raise UserError("learner.device is cuda, but torch finds no GPU. Set learner.device=cpu.")
        cuda = settings.device != "cpu" and torch.cuda.is_available()
        if cuda and settings.deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        fast = cuda and torch.cuda.is_bf16_supported(including_emulation=False)
        precision = (
            ("bfloat16" if fast else "float32") if settings.precision == "auto" else settings.precision
        )
        # No timing decides this, since it could come out differently on a resume and change the rounding.
        wants_onednn = settings.matmul == "onednn" or (settings.matmul == "auto" and "AMD" in _processor())
        return cls(
            device=torch.device("cuda" if cuda else "cpu"),
            precision=precision,
            activation_checkpointing=settings.activation_checkpointing,
            offload=settings.offload,
            batching=settings.batching,
            deterministic=settings.deterministic or not cuda,
            onednn=wants_onednn and not cuda and has_onednn(precision),
        )

    @property
    def on_gpu(self) -> bool:
        """Whether the device queues its work, so that launches and waits cost more than small operations."""
        return self.device.type != "cpu"

    def free_bytes(self) -> int:
        """Return how much GPU memory may be used: what is free, or a fixed quarter if results must repeat."""
        free, total = torch.cuda.mem_get_info(self.device)
        cached = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        return total // 4 if self.deterministic else free + cached

    def describe(self) -> dict[str, Any]:
        """Describe the hardware and the settings on which the exact bits of a result depend."""
        cuda = self.device.type == "cuda"
        return {
            "device": self.device.type,
            "hardware": torch.cuda.get_device_name() if cuda else _processor(),
            "threads": torch.get_num_threads(),
            "precision": self.precision,
            "deterministic": self.deterministic,
            "onednn": self.onednn,
            "onednn_layers": [kind.__name__ for kind in REPLACEMENTS] if self.onednn else None,
            "weight_gradients": ("blocks" if HAS_AVX512 else "mkl") if self.onednn else None,
        }

    def autocast(self) -> AbstractContextManager[Any]:
        """Return a context in which matrix products run in `precision`."""
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.precision == "bfloat16")

    def probing(self) -> AbstractContextManager[Any]:
        """Return a context in which a model computes in float32, even if it holds weights in bfloat16."""
        return InFloat32() if self.precision == "bfloat16" else nullcontext()

    @contextmanager
    def repeatable(self) -> Iterator[None]:
        """Use deterministic kernels inside the context, if `deterministic` is set."""
        if not self.deterministic or torch.are_deterministic_algorithms_enabled():
            yield
            return
        switches: Any = torch.utils.deterministic
        fills = switches.fill_uninitialized_memory
        switches.fill_uninitialized_memory = False  # Filling new tensors is only a debugging aid.
        torch.use_deterministic_algorithms(True)
        try:
            yield
        finally:
            torch.use_deterministic_algorithms(False)
            switches.fill_uninitialized_memory = fills

    def place(self, module: nn.Module) -> None:
        """Move a freshly loaded model to the device, and prepare it to run.

        The model always stays in eval mode, because dropout would make π_θ noisy.
        """
        if self.precision == "bfloat16":
            narrow_frozen_weights(module)
        module.eval().to(self.device)
        if self.device.type == "cpu":
            # Loaded tensors may map the file at any alignment, and BLAS's rounding depends on the alignment.
            for parameter in module.parameters():
                if not getattr(parameter, "is_shared_base", False):
                    parameter.data = parameter.data.clone()
        self.equip(module)

    def equip(self, module: nn.Module) -> None:
        """Choose the module's kernels, and turn on activation checkpointing if it is asked for."""
        if self.on_gpu:
            # cuDNN's attention builds a graph for every new shape, and batches rarely share a shape.
            # It is off for the whole process, since a layer that reruns in backward needs the same kernel.
            torch.backends.cuda.enable_cudnn_sdp(False)
        if self.onednn:
            use_onednn(module)
        if self.activation_checkpointing:
            _checkpoint_layers(module)


HOST = Compute(torch.device("cpu"))  # For work that only loads and saves.


def _recomputed(method: Callable[[], Any], *arguments: Any, **keywords: Any) -> Any:
    forward = method()
    if not torch.is_grad_enabled():
        return forward(*arguments, **keywords)
    return checkpoint(partial(forward, **keywords), *arguments, use_reentrant=False)


def _checkpoint_layers(module: nn.Module) -> None:
    """Make each transformer layer recompute its activations in the backward pass.

    Transformers' own switch acts only in training mode, which would turn dropout on.
    """
    from transformers.modeling_layers import GradientCheckpointingLayer

    layers = [layer for layer in module.modules() if isinstance(layer, GradientCheckpointingLayer)]
    if not layers:
        raise UserError(
            f"{type(module).__name__} has no layers to checkpoint. "
            "Set learner.activation_checkpointing=false."
        )
    for layer in layers:
        # The reference is weak, because a cycle would keep a dropped model in memory.
        layer.forward = partial(_recomputed, weakref.WeakMethod(layer.forward))
