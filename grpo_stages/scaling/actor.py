"""The one kind of actor: it holds objects under numbers, and calls their methods.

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
    """Stands for a held object among a call's arguments."""

    number: int


class Call(NamedTuple):
    name: str  # Of a method, or an attribute.
    arguments: Sequence[Any] = ()
    target: int = ROOT
    keep_as: int | None = None  # The result stays in the actor, under this number.
    dropped: Sequence[int] = ()


class Place(NamedTuple):
    host: str
    gpus: list[str]
    sees_run: bool


class Actor:
    def __init__(self, environment: dict[str, str], heartbeat_key: str) -> None:
        os.environ.update(environment)
        self._heartbeat = Heartbeat(heartbeat_key)
        self._objects: dict[int, Any] = {}
        self._host = ray.util.get_node_ip_address()
        # Torch would go by the host's name, which may not be an address that the other nodes can reach.
        for interface, addresses in psutil.net_if_addrs().items():
            if any(each.address == self._host for each in addresses):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
                os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)

    def place(self, run: Path) -> Place:
        return Place(self._host, [str(gpu) for gpu in ray.get_gpu_ids()], (run / "run.json").is_file())

    def start(self, factory: str, environment: dict[str, str], pickled_arguments: bytes) -> None:
        os.environ.update(environment)
        module, _, name = factory.partition(":")
        make = getattr(import_module(f"{__package__}.{module}"), name)
        self._objects[ROOT] = make(*ray.cloudpickle.loads(pickled_arguments))

    def call(self, call: Call, answers: bool = True) -> Any:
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
