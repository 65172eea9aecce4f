"""What a sampler's actor holds: a whole policy of its own, which takes new weights piece by piece."""

import os
from collections.abc import Sequence

import torch
from safetensors.torch import load

from grpo_flow.grpo_stages.engines.blueprints import PolicyBlueprint
from grpo_flow.grpo_stages.engines.compute import Compute
from grpo_flow.grpo_stages.engines.host import SamplerBlueprint
from grpo_flow.grpo_stages.engines.protocols import Completion, Decoding, Request
from grpo_flow.grpo_stages.engines.torch_sampler import TorchSampler
from grpo_flow.grpo_stages.engines.vllm_sampler import VllmSampler
from grpo_flow.grpo_stages.runtime import Runtime
from grpo_flow.storage.errors import GrpoFlowError


class TorchReplica:
    def __init__(self, blueprint: SamplerBlueprint, compute: Compute, runtime: Runtime) -> None:
        assert blueprint.source is not None
        self._model = PolicyBlueprint(blueprint.source).build(compute)
        self._sampler = TorchSampler(self._model, runtime.learner.token_budget)
        self._awaited: dict[str, torch.Tensor] = {}

    def wake(self) -> None:
        self._model.module.to(self._model.compute.device)

    def sleep(self) -> None:
        self._model.module.cpu()
        torch.cuda.empty_cache()

    def begin_update(self) -> None:
        self._awaited = self._model.module.state_dict()

    def take(self, piece: bytes | None) -> bool:
        """None ends the update. Returns whether more may come."""
        if piece is None and self._awaited:
            raise GrpoFlowError(f"A sampler was not sent {next(iter(self._awaited))}. Train without Ray.")
        for name, tensor in load(piece).items() if piece else ():
            self._awaited.pop(name).copy_(tensor)
        return piece is not None

    def sample(self, requests: Sequence[Request], decoding: Decoding) -> list[Completion]:
        return self._sampler.sample(requests, decoding)


class VllmReplica(VllmSampler):
    def __init__(self, blueprint: SamplerBlueprint, compute: Compute, runtime: Runtime) -> None:
        if compute.device.type == "cuda" and compute.deterministic:
            os.environ.setdefault("VLLM_BATCH_INVARIANT", "1")
        super().__init__(
            blueprint.config_folder,
            list,  # It has no learner's tensors to take.
            blueprint.max_tokens,
            compute,
            runtime.vllm,
            worker_extension_cls=f"{__package__}.vllm_transfer.Registration",
            weight_transfer_config={"backend": "grpo_flow"},
        )

    def begin_update(self) -> None:
        self._engine.collective_rpc("start_weight_update")

    def take(self, piece: bytes | None) -> bool:
        if piece is None:
            self._engine.collective_rpc("finish_weight_update")
            self._forget_prefixes()
        else:
            self._engine.collective_rpc("update_weights", args=({"piece": piece},))
        return piece is not None


def make_replica(blueprint: SamplerBlueprint, runtime: Runtime) -> TorchReplica | VllmReplica:
    torch.set_num_threads(runtime.ray.cpus_per_worker)
    kind = VllmReplica if blueprint.engine == "vllm" else TorchReplica
    return kind(blueprint, Compute.choose(runtime.learner), runtime)
