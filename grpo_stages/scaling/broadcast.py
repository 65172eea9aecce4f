"""Sending weights from a rank's device to the samplers' devices, over a process group of their own."""

import json
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed

from .layout import Member

Rendezvous = Path | tuple[str, int]  # A file, or a host and a port.
# Ranks wait while rank 0 downloads a model. A worker that is lost or hangs is noticed long before this.
COLLECTIVE_TIMEOUT = timedelta(hours=2)


def open_store(rendezvous: Rendezvous) -> Any:
    """Open the key-value store through which the members of a group find each other."""
    if isinstance(rendezvous, Path):
        return distributed.FileStore(str(rendezvous))
    return distributed.TCPStore(*rendezvous)


class GroupAddress(NamedTuple):
    """What a process needs to join a broadcast group: where the group meets, and its own place in it."""

    rendezvous: Rendezvous
    member: Member


class Channel:
    """A process group in which member 0 sends weights and all the others receive them.

    It is separate from the process's default group.
    """

    def __init__(self, group_address: GroupAddress, device: torch.device) -> None:
        rendezvous, member = group_address
        self._device = device
        # The store must outlive the group, since a file store is deleted with its last user.
        self._store = distributed.PrefixStore(f"weights-{member.group}", open_store(rendezvous))
        where = self._store, member.place, member.size
        if device.type == "cuda" and not member.shares_device:
            options = distributed.ProcessGroupNCCL.Options()
            options._timeout = COLLECTIVE_TIMEOUT
            self._group: Any = distributed.ProcessGroupNCCL(*where, options)
        else:  # Gloo takes a GPU's tensors too, and passes them through the host.
            self._group = distributed.ProcessGroupGloo(*where, COLLECTIVE_TIMEOUT)

    def _pass(self, tensor: Tensor) -> Tensor:
        self._group.broadcast(
            tensor.view(-1).view(torch.uint8), 0
        ).wait()  # It is sent as bytes, which any back end takes.
        return tensor

    def send(self, piece: dict[str, Tensor]) -> None:
        """Send some tensors, after their names and shapes. An empty piece ends the weights."""
        header = json.dumps([(name, str(each.dtype), each.shape) for name, each in piece.items()]).encode()
        self._pass(torch.tensor([len(header)], device=self._device))
        self._pass(torch.tensor(list(header), dtype=torch.uint8, device=self._device))
        for tensor in piece.values():
            self._pass(tensor.contiguous())

    def _receive(self, shape: list[int], dtype: torch.dtype) -> Tensor:
        return self._pass(torch.empty(shape, dtype=dtype, device=self._device))

    def receive(self) -> Iterator[tuple[str, Tensor]]:
        """Yield the weights by name, one tensor at a time, until the sender ends them."""
        while header := json.loads(
            bytes(self._receive(self._receive([1], torch.long).tolist(), torch.uint8).tolist())
        ):
            for name, dtype, shape in header:
                yield name, self._receive(shape, getattr(torch, dtype.removeprefix("torch.")))
