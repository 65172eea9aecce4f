"""What a sampler's actor holds: a whole policy of its own, which receives new weights from a rank."""

import os
from collections.abc import Sequence

import torch

from ...storage import GrpoFlowError
from ..config import Runtime
from ..engines.devices.compute import Compute
from ..engines.host import SamplerSpec
from ..engines.options import LearnerOptions, VllmOptions
from ..engines.protocols import Completion, Decoding, Request
from ..engines.sampling.torch_sampler import TorchSampler
from ..engines.sampling.vllm_sampler import VllmSampler
from ..engines.specs import PolicySpec
from .broadcast import Channel, GroupAddress


class TorchReplica:
    """A torch sampler with its own frozen copy of the policy."""

    def __init__(self, spec: SamplerSpec, compute: Compute, runtime: Runtime) -> None:
        assert spec.source is not None
        self._model = PolicySpec(spec.source, is_frozen=True).build(compute)
        self._sampler = TorchSampler(self._model, runtime.learner.token_budget)

    def connect(self, group_addresses: Sequence[GroupAddress]) -> None:
        """Join the group that broadcasts the weights. This replica has one device, and so one address."""
        self._channel = Channel(group_addresses[0], self._model.compute.device)

    def sleep(self) -> None:
        """Move the model to host memory, to free the GPU until the next weights arrive."""
        self._model.module.cpu()
        torch.cuda.empty_cache()

    def receive_weights(self) -> None:
        """Move the model to its device, and overwrite every weight with the one that a rank sends."""
        awaited = self._model.module.to(self._model.compute.device).state_dict()
        for name, tensor in self._channel.receive():
            awaited.pop(name).copy_(tensor)
        if awaited:
            raise GrpoFlowError(f"A sampler was not sent {next(iter(awaited))}. Train without Ray.")

    def sample(self, requests: Sequence[Request], decoding: Decoding) -> list[Completion]:
        """Return one completion for each request, in the same order."""
        return self._sampler.sample(requests, decoding)


class VllmReplica(VllmSampler):
    """A vLLM sampler that receives its weights from a rank's broadcast."""

    def __init__(self, spec: SamplerSpec, compute: Compute, runtime: Runtime) -> None:
        if compute.device.type == "cuda" and compute.deterministic:
            os.environ.setdefault("VLLM_BATCH_INVARIANT", "1")  # Safe here, where nothing is trained.
        super().__init__(
            spec.config_folder,
            list,  # It has no learner's tensors to take.
            spec.max_tokens,
            compute,
            runtime.vllm.to(VllmOptions),
            worker_extension_cls=f"{__package__}.vllm_transfer.Registration",
            weight_transfer_config={"backend": "grpo_flow"},
        )

    def connect(self, group_addresses: Sequence[GroupAddress]) -> None:
        """Join the groups that broadcast the weights. There is one address for each of vLLM's processes."""
        self._engine.collective_rpc(
            "init_weight_transfer_engine", args=({"group_addresses": group_addresses},)
        )

    def receive_weights(self) -> None:
        """Wake the engine, and load the weights that the ranks send, through `BroadcastTransfer`."""
        with self.taking_weights():
            self._engine.collective_rpc("start_weight_update")
            self._engine.collective_rpc("update_weights", args=({},))
            self._engine.collective_rpc("finish_weight_update")


def make_replica(spec: SamplerSpec, runtime: Runtime) -> TorchReplica | VllmReplica:
    """Build the replica for the engine in `spec`, inside a sampler's actor."""
    torch.set_num_threads(runtime.ray.cpus_per_worker)
    kind = VllmReplica if spec.engine == "vllm" else TorchReplica
    return kind(spec, Compute.choose(runtime.learner.to(LearnerOptions)), runtime)
