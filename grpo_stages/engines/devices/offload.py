"""Keeping idle tensors out of the device's memory: a GPU's go to host memory, and a CPU's go to a file."""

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
    """Zeroed tensors with the shapes of the given ones, stored off their device.

    For GPU tensors they are in host memory. For CPU tensors they map a temporary file, of which the kernel
    caches as much as it has room for.
    """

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
        """Map all of a tensor's pages for writing in one call, which avoids a page fault for each."""
        if self._mapping is not None and sys.platform == "linux":
            with suppress(OSError):  # Linux before 5.14 lacks this option.
                self._mapping.madvise(_MADV_POPULATE_WRITE, *self._spans[index])

    def release(self, indices: Iterable[int], *_: object) -> None:
        """Drop these tensors' pages from the process's memory. Their values stay in the file."""
        if self._mapping is not None:
            for index in indices:
                self._mapping.madvise(mmap.MADV_DONTNEED, *self._spans[index])


def _mapped_file(size: int) -> mmap.mmap:
    try:
        with closing(tempfile.TemporaryFile()) as file:  # It has no name, so a kill leaves nothing behind.
            # A disk that fills under a mapping kills the process, so the room is claimed now.
            getattr(os, "posix_fallocate", lambda *_: file.truncate(size))(file.fileno(), 0, size)
            return mmap.mmap(file.fileno(), size)
    except OSError as error:
        raise UserError(
            f"learner.offload cannot store {size / 1e9:.1f} GB in {tempfile.gettempdir()}: {error.strerror}. "
            "Set TMPDIR to a folder on a disk with room, or set learner.offload=false."
        ) from error


class OffloadedWeights:
    """A frozen model's weights, which are on the device only inside this context manager.

    A GPU gets all of them for a whole batch. A CPU reads them from the file one layer at a time.
    """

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
    """An AdamW that steps one parameter at a time, with only that parameter's moments on the device."""

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        super().__init__(parameters, fused=True)
        self._index_of = {each: index for index, each in enumerate(self.param_groups[0]["params"])}
        self._buffers = {name: OffloadBuffer(list(self._index_of)) for name in MOMENTS}

    def new_moment(self, parameter: Tensor, name: str) -> Tensor:
        """Return the offloaded tensor that stores one of a parameter's `MOMENTS`. It is not cleared."""
        return self._buffers[name].tensors[self._index_of[parameter]]

    def release(self, parameters: Iterable[Tensor]) -> None:
        """Drop the pages of these parameters' moments from memory, if the moments are in a file."""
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
        """Update each parameter that has a gradient, and offload its moments again."""
        try:
            for parameter in self._index_of:
                if parameter.grad is not None:
                    self._step_one(parameter)
        finally:
            self.param_groups[0]["params"] = list(self._index_of)
