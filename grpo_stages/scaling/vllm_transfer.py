"""A back end of vLLM's weight-transfer interface, for the weights that a rank broadcasts.

vLLM's own back ends each need GPUs, and either devices of their own (NCCL) or shared ones (IPC).
"""

from collections.abc import Sequence
from dataclasses import dataclass

from vllm.distributed import get_tensor_model_parallel_rank
from vllm.distributed.weight_transfer import WeightTransferEngineFactory, base
from vllm.model_executor.model_loader import reload

from ...storage import GrpoFlowError
from ..engines.sampling.vllm_sampler import has_own_head, without_head
from .broadcast import Channel, GroupAddress


@dataclass
class GroupAddresses(base.WeightTransferInitInfo):
    """The argument that starts a `BroadcastTransfer`: one group address for each tensor-parallel rank."""

    group_addresses: Sequence[GroupAddress]


class BroadcastTransfer(base.WeightTransferEngine):
    """Receives weights from a `Channel` inside one of vLLM's processes, and loads them into its model."""

    init_info_cls = GroupAddresses
    update_info_cls = base.WeightTransferUpdateInfo

    def init_transfer_engine(self, init_info: GroupAddresses) -> None:
        """Join the broadcast group at the address for this process's tensor-parallel rank."""
        self._channel = Channel(init_info.group_addresses[get_tensor_model_parallel_rank()], self.device)

    def shutdown(self) -> None:
        """Do nothing, because the group ends with the process."""

    def start_weight_update(self) -> None:
        """Note which parameters must arrive, and prepare the model for reloading."""
        self._awaited = {name for name, _ in self.model.named_parameters()}
        # Newer versions choose how to reload. Older ones can only reload layer by layer.
        getattr(reload, "start_reload", reload.initialize_layerwise_reload)(self.model)

    def receive_weights(self, update_info: object) -> None:
        """Load the broadcast weights into the model, and note which parameters are still missing."""
        weights = self._channel.receive()
        loaded = self.model.load_weights(weights if has_own_head(self.model) else without_head(weights))
        for _ in weights:  # The sender waits until all are taken, also those that this model has no use for.
            pass
        self._awaited = set() if loaded is None else self._awaited - loaded  # Some models return None.

    def finish_weight_update(self) -> None:
        """Finish the reload, and raise an error if a parameter was not sent."""
        if hasattr(reload, "finish_reload"):
            reload.finish_reload(self.model, self.model_config, self.device)
        else:
            reload.finalize_layerwise_reload(self.model, self.model_config)
        if self._awaited:  # vLLM would only warn, in an actor's log.
            raise GrpoFlowError(f"vLLM was not sent {min(self._awaited)}. Set sampling.engine=torch.")


class Registration:
    """An empty worker extension. Naming it makes each of vLLM's processes import this module."""


WeightTransferEngineFactory.register_engine("grpo_flow", BroadcastTransfer)
