"""What a learner's actor holds: one rank's shard of every model."""

import socket
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh

from ...storage import UserError
from ..config import Runtime
from ..engines.cpu.allocator import return_freed_memory
from ..engines.devices.compute import Compute
from ..engines.models.causal_model import CausalModel
from ..engines.models.weight_stream import cast_matrices, in_pieces
from ..engines.options import HostOptions, LearnerOptions
from ..engines.sampling.engine_choice import engine_for
from ..engines.specs import PolicySpec, RewardModelSpec
from ..engines.training.learner import TorchLearner
from ..engines.training.reward_model import RewardModel
from .broadcast import COLLECTIVE_TIMEOUT, Channel, GroupAddress, Rendezvous, open_store
from .sharding import shard

PIECE_BYTES = 2**27


class Rank:
    """One learner process, which builds its shards of the models and sends weights to the samplers."""

    def __init__(self, rank: int, runtime: Runtime) -> None:
        self._rank = rank
        self._runtime = runtime
        self._compute = Compute.choose(runtime.learner.to(LearnerOptions))
        self._channel: Channel | None = None  # To the samplers, for a rank that sends them the weights.
        return_freed_memory()
        torch.set_num_threads(runtime.ray.cpus_per_worker)

    def listen(self, host: str) -> tuple[str, int]:
        """Open the store through which the ranks meet, and return its host and port. Only rank 0 does this.

        The socket is made here, because torch would listen on every interface.
        """
        listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        port = listener.getsockname()[1]
        self._server = distributed.TCPStore(
            host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        return host, port

    def join(self, rendezvous: Rendezvous) -> None:
        """Join the ranks' process group, and make the device mesh over which models are sharded."""
        count, device = self._runtime.learner.processes, self._compute.device.type
        if device == "cuda":
            torch.cuda.set_device(0)  # Ray shows each rank only one GPU.
        backend, store = "cpu:gloo,cuda:nccl" if device == "cuda" else "gloo", open_store(rendezvous)
        distributed.init_process_group(
            backend, store=store, rank=self._rank, world_size=count, timeout=COLLECTIVE_TIMEOUT
        )
        self._mesh = init_device_mesh(device, (count,))

    def describe(self) -> dict[str, Any]:
        """Describe this rank's device and settings, and the number of ranks."""
        return self._compute.describe() | {"ranks": self._runtime.learner.processes}

    def choose_engine(self) -> tuple[str, str]:
        """Return the samplers' engine and the reason. Tensor parallelism without vLLM is a `UserError`."""
        engine, reason = engine_for(
            self._runtime.to(HostOptions), self._compute.device.type, shares_process=False
        )
        if engine == "torch" and self._runtime.vllm.tensor_parallel_size > 1:
            raise UserError(
                f"Only vLLM has tensor parallelism, and it is not used, because {reason}. "
                "Set sampling.engine=vllm, or remove sampling.vllm.tensor_parallel_size."
            )
        return engine, reason

    def policy(self, spec: PolicySpec) -> CausalModel:
        """Build a causal model together with the other ranks, and return this rank's shard."""
        return shard(spec.build, self._compute, self._mesh)

    def reward_model(self, spec: RewardModelSpec) -> RewardModel:
        """Build a reward model together with the other ranks, and return this rank's shard."""
        return shard(spec.build, self._compute, self._mesh)

    def learner(self, model: CausalModel, stored_optimizer: Path | None) -> TorchLearner:
        """Give this rank's shard an optimizer. `ShardedLearner` keeps track of any critic."""
        return TorchLearner(model, stored_optimizer)

    def connect(self, group_addresses: dict[int, GroupAddress]) -> None:
        """Join the samplers' group, if this is one of the ranks that send."""
        if self._rank in group_addresses:
            self._channel = Channel(group_addresses[self._rank], self._compute.device)

    def send_weights(self, model: CausalModel, engine: str) -> None:
        """Send the model's weights to the samplers, in the layout that their engine takes.

        Every rank helps to gather each tensor, and the ranks that send pass it on.
        """
        dtype = getattr(torch, self._compute.precision)
        weights = cast_matrices(model.named_weights(), dtype) if engine == "vllm" else model.merged_weights()
        for piece in chain(in_pieces(weights, PIECE_BYTES), [{}]):
            if self._channel is not None:
                self._channel.send(piece)

    def release_cache(self) -> None:
        """Free the GPU memory that torch has cached, so that a sampler on the same GPU can use it."""
        if self._compute.device.type == "cuda":
            torch.cuda.empty_cache()
