"""Keeping tensors that wait out of the device's memory: a GPU's on the host, and a CPU's in a file."""

import mmap
import os
import sys
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import closing, suppress
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor, nn

from ....storage.errors import UserError

MOMENTS = ("exp_avg", "exp_avg_sq")
_MADV_POPULATE_WRITE = 23


class OffloadBuffer:
    """Zeroed tensors of the given ones' shapes. The kernel caches as much of the file as it has room for."""

    def __init__(self, like: Sequence[Tensor]) -> None:
        self._mapping: mmap.mmap | None = None
        if not like[0].is_cpu:
            self.tensors = [torch.zeros_like(each, device="cpu") for each in like]
            return
        sizes = [-(-each.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE for each in like]
        starts = [0, *accumulate(sizes)]
        self._spans = list(zip(starts, sizes, strict=False))
        self._mapping = _mapped_file(starts[-1])
        part = partial(torch.frombuffer, self._mapping)
        self.tensors = [
            part(dtype=each.dtype, count=each.numel(), offset=start).view(each.shape)
            for each, start in zip(like, starts, strict=False)
        ]

    def fetch(self, index: int) -> None:
        """Map a tensor's pages for writing in one go, which spares a fault for each."""
        if self._mapping is not None and sys.platform == "linux":
            with suppress(OSError):  # Before Linux 5.14.
                self._mapping.madvise(_MADV_POPULATE_WRITE, *self._spans[index])

    def release(self, indices: Iterable[int], *_: object) -> None:
        """Let go of the pages that using these tensors has brought in."""
        if self._mapping is not None:
            for index in indices:
                self._mapping.madvise(mmap.MADV_DONTNEED, *self._spans[index])


def _mapped_file(size: int) -> mmap.mmap:
    try:
        with closing(tempfile.TemporaryFile()) as file:  # Nameless, so that a kill leaves nothing behind.
            # A disk that fills under a mapping kills the process, so the room is claimed now.
            getattr(os, "posix_fallocate", lambda *_: file.truncate(size))(file.fileno(), 0, size)
            return mmap.mmap(file.fileno(), size)
    except OSError as error:
        raise UserError(
            f"learner.offload cannot have {size / 1e9:.1f} GB in {tempfile.gettempdir()}: {error.strerror}. "
            "Set TMPDIR to a folder on a disk with room, or set learner.offload=false."
        ) from error


class OffloadedWeights:
    """A frozen model's. On a GPU they come in whole for a batch, and on the CPU a layer at a time."""

    def __init__(self, module: nn.Module, device: torch.device) -> None:
        index_of = {parameter: index for index, parameter in enumerate(module.parameters())}
        self._device = device
        self._parameters = list(index_of)
        self._buffer = buffer = OffloadBuffer(self._parameters)
        for parameter, index in index_of.items():
            parameter.data = buffer.tensors[index].copy_(parameter.detach())
            buffer.release([index])
        for layer in module.modules():
            if own := [index_of[parameter] for parameter in layer.parameters(recurse=False)]:
                layer.register_forward_hook(partial(buffer.release, own))

    def _move(self, device: torch.device) -> None:
        for parameter, stored in zip(self._parameters, self._buffer.tensors, strict=True):
            parameter.data = stored.to(device)

    def __enter__(self) -> None:
        self._move(self._device)

    def __exit__(self, *_: object) -> None:
        self._move(torch.device("cpu"))
        self._buffer.release(range(len(self._parameters)))


class OffloadedAdamW(torch.optim.AdamW):
    """Steps one parameter at a time, with only that one's moments on the device."""

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        super().__init__(parameters, fused=True)
        self._index_of = {each: index for index, each in enumerate(self.param_groups[0]["params"])}
        self._buffers = {name: OffloadBuffer(list(self._index_of)) for name in MOMENTS}

    def new_moment(self, parameter: Tensor, name: str) -> Tensor:
        return self._buffers[name].tensors[self._index_of[parameter]]

    def release(self, parameters: Iterable[Tensor]) -> None:
        for parameter in parameters:
            for buffer in self._buffers.values():
                buffer.release([self._index_of[parameter]])

    def _step_one(self, parameter: Tensor) -> None:
        for buffer in self._buffers.values():
            buffer.fetch(self._index_of[parameter])
        state = self.state[parameter]  # Empty before its first step, when AdamW makes the moments.
        state.update({name: state[name].to(parameter.device) for name in MOMENTS if name in state})
        self.param_groups[0]["params"] = [parameter]
        super().step()
        for name in MOMENTS:
            if state[name] is not (stored := self.new_moment(parameter, name)):
                state[name] = stored.copy_(state[name])
        self.release([parameter])

    def step(self) -> None:  # type: ignore[override]
        try:
            for parameter in self._index_of:
                if parameter.grad is not None:
                    self._step_one(parameter)
        finally:
            self.param_groups[0]["params"] = list(self._index_of)
