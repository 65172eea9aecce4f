"""What a sampler's actor holds: a whole policy of its own, which receives new weights from a rank."""

import os
from collections.abc import Sequence

import torch

from grpo_flow.grpo_stages.engines.blueprints import PolicyBlueprint
from grpo_flow.grpo_stages.engines.compute import Compute
from grpo_flow.grpo_stages.engines.host import SamplerBlueprint
from grpo_flow.grpo_stages.engines.protocols import Completion, Decoding, Request
from grpo_flow.grpo_stages.engines.torch_sampler import TorchSampler
from grpo_flow.grpo_stages.engines.vllm_sampler import VllmSampler
from grpo_flow.grpo_stages.runtime import Runtime
from grpo_flow.grpo_stages.scaling.broadcast import Channel, Invitation
from grpo_flow.storage.errors import GrpoFlowError


class TorchReplica:
    def __init__(self, blueprint: SamplerBlueprint, compute: Compute, runtime: Runtime) -> None:
        assert blueprint.source is not None
        self._model = PolicyBlueprint(blueprint.source, is_frozen=True).build(compute)
        self._sampler = TorchSampler(self._model, runtime.learner.token_budget)

    def connect(self, invitations: Sequence[Invitation]) -> None:
        self._channel = Channel(invitations[0], self._model.compute.device)

    def sleep(self) -> None:
        self._model.module.cpu()
        torch.cuda.empty_cache()

    def receive_weights(self) -> None:
        awaited = self._model.module.to(self._model.compute.device).state_dict()
        for name, tensor in self._channel.receive():
            awaited.pop(name).copy_(tensor)
        if awaited:
            raise GrpoFlowError(f"A sampler was not sent {next(iter(awaited))}. Train without Ray.")

    def sample(self, requests: Sequence[Request], decoding: Decoding) -> list[Completion]:
        return self._sampler.sample(requests, decoding)


class VllmReplica(VllmSampler):
    def __init__(self, blueprint: SamplerBlueprint, compute: Compute, runtime: Runtime) -> None:
        if compute.device.type == "cuda" and compute.deterministic:
            os.environ.setdefault("VLLM_BATCH_INVARIANT", "1")  # Safe here, where nothing is trained.
        super().__init__(
            blueprint.config_folder,
            list,  # It has no learner's tensors to take.
            blueprint.max_tokens,
            compute,
            runtime.vllm,
            worker_extension_cls=f"{__package__}.vllm_transfer.Registration",
            weight_transfer_config={"backend": "grpo_flow"},
        )

    def connect(self, invitations: Sequence[Invitation]) -> None:
        """There is one invitation for each of vLLM's processes."""
        self._engine.collective_rpc("init_weight_transfer_engine", args=({"invitations": invitations},))

    def receive_weights(self) -> None:
        with self.taking_weights():
            self._engine.collective_rpc("start_weight_update")
            self._engine.collective_rpc("update_weights", args=({},))
            self._engine.collective_rpc("finish_weight_update")


def make_replica(blueprint: SamplerBlueprint, runtime: Runtime) -> TorchReplica | VllmReplica:
    torch.set_num_threads(runtime.ray.cpus_per_worker)
    kind = VllmReplica if blueprint.engine == "vllm" else TorchReplica
    return kind(blueprint, Compute.choose(runtime.learner), runtime)
