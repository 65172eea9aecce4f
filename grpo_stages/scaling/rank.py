"""What a learner's actor holds: one rank's shard of every model."""

import socket
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh

from grpo_flow.grpo_stages.engines.allocator import return_freed_memory
from grpo_flow.grpo_stages.engines.blueprints import PolicyBlueprint, RewardBlueprint
from grpo_flow.grpo_stages.engines.causal_model import CausalModel
from grpo_flow.grpo_stages.engines.compute import Compute
from grpo_flow.grpo_stages.engines.engine_choice import engine_for
from grpo_flow.grpo_stages.engines.learner import TorchLearner
from grpo_flow.grpo_stages.engines.reward_model import RewardModel
from grpo_flow.grpo_stages.engines.weight_stream import cast_matrices, in_pieces
from grpo_flow.grpo_stages.runtime import Runtime
from grpo_flow.grpo_stages.scaling.broadcast import (
    COLLECTIVE_TIMEOUT,
    Channel,
    Invitation,
    Meeting,
    open_store,
)
from grpo_flow.grpo_stages.scaling.sharding import shard
from grpo_flow.storage.errors import UserError

PIECE_BYTES = 2**27


class Rank:
    def __init__(self, rank: int, runtime: Runtime) -> None:
        self._rank = rank
        self._runtime = runtime
        self._compute = Compute.choose(runtime.learner)
        self._channel: Channel | None = None  # To the samplers, for a rank that sends them the weights.
        return_freed_memory()
        torch.set_num_threads(runtime.ray.cpus_per_worker)

    def listen(self, host: str) -> tuple[str, int]:
        """Rank 0 opens the port at which the ranks meet. Left to itself, torch would on every interface."""
        listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        port = listener.getsockname()[1]
        self._server = distributed.TCPStore(
            host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        return host, port

    def join(self, meeting: Meeting) -> None:
        count, device = self._runtime.learner.processes, self._compute.device.type
        if device == "cuda":
            torch.cuda.set_device(0)  # The only one that Ray shows it.
        distributed.init_process_group(
            "cpu:gloo,cuda:nccl" if device == "cuda" else "gloo",
            store=open_store(meeting),
            rank=self._rank,
            world_size=count,
            timeout=COLLECTIVE_TIMEOUT,
        )
        self._mesh = init_device_mesh(device, (count,))

    def describe(self) -> dict[str, Any]:
        return self._compute.describe() | {"ranks": self._runtime.learner.processes}

    def choose_engine(self) -> tuple[str, str]:
        engine, reason = engine_for(self._runtime, self._compute.device.type)
        if engine == "torch" and self._runtime.vllm.tensor_parallel_size > 1:
            raise UserError(
                f"Only vLLM has tensor parallelism, and it is not used, because {reason}. "
                "Set sampling.engine=vllm, or remove sampling.vllm.tensor_parallel_size."
            )
        return engine, reason

    def policy(self, blueprint: PolicyBlueprint) -> CausalModel:
        return shard(blueprint.build, self._compute, self._mesh)

    def reward_model(self, blueprint: RewardBlueprint) -> RewardModel:
        return shard(blueprint.build, self._compute, self._mesh)

    def learner(self, model: CausalModel, stored_optimizer: Path | None) -> TorchLearner:
        return TorchLearner(model, stored_optimizer)

    def connect(self, invitations: dict[int, Invitation]) -> None:
        """Join the samplers' group, if this is one of the ranks that send."""
        if self._rank in invitations:
            self._channel = Channel(invitations[self._rank], self._compute.device)

    def send_weights(self, model: CausalModel, engine: str) -> None:
        """Every rank helps to gather each tensor, and the senders pass it on."""
        weights = (
            cast_matrices(model.named_weights(), getattr(torch, self._compute.precision))
            if engine == "vllm"
            else model.merged_weights()
        )
        for piece in chain(in_pieces(weights, PIECE_BYTES), [{}]):
            if self._channel is not None:
                self._channel.send(piece)

    def release_cache(self) -> None:
        if self._compute.device.type == "cuda":
            torch.cuda.empty_cache()
