"""A back end of vLLM's weight-transfer interface, for pieces that Ray's object store has delivered.

vLLM's own back ends each need GPUs, and either devices of their own (NCCL) or shared ones (IPC).
"""

from dataclasses import dataclass

from safetensors.torch import load
from vllm.distributed.weight_transfer import WeightTransferEngineFactory, base
from vllm.model_executor.model_loader import reload

from grpo_flow.storage.errors import GrpoFlowError


@dataclass
class Piece(base.WeightTransferUpdateInfo):
    piece: bytes


class PieceTransfer(base.WeightTransferEngine):
    init_info_cls = base.WeightTransferInitInfo
    update_info_cls = Piece

    def init_transfer_engine(self, init_info: object) -> None:
        """There is no connection to make."""

    def shutdown(self) -> None:
        """Nor one to close."""

    def start_weight_update(self) -> None:
        self._awaited = {name for name, _ in self.model.named_parameters()}
        reload.initialize_layerwise_reload(self.model)

    def receive_weights(self, update_info: Piece) -> None:
        loaded = self.model.load_weights(load(update_info.piece).items())
        self._awaited = set() if loaded is None else self._awaited - loaded  # Not every model says.

    def finish_weight_update(self) -> None:
        reload.finalize_layerwise_reload(self.model, self.model_config)
        if self._awaited:  # vLLM would only warn, in an actor's log.
            raise GrpoFlowError(f"vLLM was not sent {min(self._awaited)}. Set sampling.engine=torch.")


class Registration:
    """Named as a worker extension, so that each of vLLM's processes imports this module."""


WeightTransferEngineFactory.register_engine("grpo_flow", PieceTransfer)
