"""The Ray actor that every worker runs. It holds objects under numbers, and calls their methods.

Ray's own calls return results by value, and a rank's shard of a model cannot leave its process. A rank also
holds several models that share one process group, so they cannot be actors of their own.

This file imports no torch, so that an actor's environment is set before any library reads it.
"""

import gc
import os
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import ray

from .heartbeat import Heartbeat

ROOT = 0  # The number of the rank or the replica itself.


class Handle(NamedTuple):
    """A reference to an object that an actor holds. It can be passed as an argument of a call."""

    number: int


class Call(NamedTuple):
    """A request to call a method, or read an attribute, of the object with the number `target`."""

    name: str  # The name of the method or the attribute.
    arguments: Sequence[Any] = ()
    target: int = ROOT
    keep_as: int | None = None  # If given, the result stays in the actor under this number.
    dropped: Sequence[int] = ()  # The numbers of the objects to delete before the call.


class Place(NamedTuple):
    """Where an actor runs: its node's IP address, its GPUs, and whether it can see the run folder."""

    host: str
    gpus: list[str]
    sees_run: bool


class Actor:
    """One worker process, which becomes a rank or a sampler replica when `start` is called."""

    def __init__(self, environment: dict[str, str], heartbeat_key: str) -> None:
        os.environ.update(environment)
        self._heartbeat = Heartbeat(heartbeat_key)
        self._objects: dict[int, Any] = {}
        self._host = ray.util.get_node_ip_address()
        # Torch would use the host's name, which may not be an address that the other nodes can reach.
        for interface, addresses in psutil.net_if_addrs().items():
            if any(each.address == self._host for each in addresses):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
                os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)

    def place(self, run: Path) -> Place:
        """Report this actor's node and GPUs, and whether the run folder exists there."""
        return Place(self._host, [str(gpu) for gpu in ray.get_gpu_ids()], (run / "run.json").is_file())

    def start(self, factory: str, environment: dict[str, str], pickled_arguments: bytes) -> None:
        """Set the environment, then build the root object. `factory` is "module:name" in this package."""
        os.environ.update(environment)
        module, _, name = factory.partition(":")
        make = getattr(import_module(f"{__package__}.{module}"), name)
        self._objects[ROOT] = make(*ray.cloudpickle.loads(pickled_arguments))

    def call(self, call: Call, answers: bool = True) -> Any:
        """Carry out a call, and return its result unless that is kept here or `answers` is false."""
        for number in call.dropped:
            del self._objects[number]
        if call.dropped:
            gc.collect()  # FSDP's state has cycles.
        arguments = [
            self._objects[each.number] if isinstance(each, Handle) else each for each in call.arguments
        ]
        found = getattr(self._objects[call.target], call.name)
        with self._heartbeat.watching(call.keep_as is None):  # Making a model may wait long for a download.
            result = found(*arguments) if callable(found) else found
        if call.keep_as is not None:
            self._objects[call.keep_as] = result
        return result if answers and call.keep_as is None else None
