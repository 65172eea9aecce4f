"""Sharding a model with FSDP2, over a process group that exists already. Every rank makes every call."""

import pickle
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers.modeling_layers import GradientCheckpointingLayer

from ...storage import UserError, first_line
from ..engines.devices.compute import Compute
from ..engines.devices.ranks import Ranks, T
from ..engines.models.causal_model import CausalModel
from ..engines.training.reward_model import RewardModel

Model = TypeVar("Model", CausalModel, RewardModel)


class _Root(nn.Module):
    """The outermost FSDP unit, which owns the parameters outside the layers.

    In one unit, a tied head stays tied, and it stays gathered while the logits are computed.
    """

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, function: Callable[[], Tensor]) -> Tensor:
        return function().clone()  # FSDP puts a hook on the output, so the output must not be a view.


class ShardedRanks(Ranks):
    """`Ranks` for a model that FSDP2 has sharded over the default process group."""

    is_sharded = True

    def __init__(self, root: Any) -> None:
        self._root = root
        self.rank, self.count = distributed.get_rank(), distributed.get_world_size()

    def in_step(self, items: Iterable[T], filler: Callable[[], T]) -> Iterator[T]:
        """Yield this rank's micro-batches, and then fillers until every rank has finished.

        Every pass gathers each layer from all ranks, so all ranks must make the same number of passes.
        """
        mine = iter(items)
        while True:
            item = next(mine, None)
            busy = torch.tensor(int(item is not None))
            distributed.all_reduce(busy)
            if not busy:
                return
            yield filler() if item is None else item

    def forward(self, function: Callable[[], Tensor]) -> Tensor:
        """Run a forward pass inside the root unit, so that FSDP gathers the root's parameters."""
        return self._root(function)

    def total(self, result: Tensor) -> Tensor:
        """End a batch: shard the root's parameters again, and sum `result` over the ranks in place."""
        self._root.reshard()  # Only a backward pass does that by itself.
        distributed.all_reduce(result)
        return result

    def gather(self, value: T) -> list[T]:
        """Return every rank's value, in rank order. The values must be picklable."""
        values: list[Any] = [None] * self.count
        distributed.all_gather_object(values, value)
        return values


def _from_first_rank(build: Callable[[], Model]) -> tuple[Model, dict[nn.Parameter, Tensor]]:
    """Build the model on rank 0, and give every rank a copy of it with empty parameters.

    The parameters' values are returned too. On the other ranks they are meta tensors, which hold no data.
    """
    message: list[Any] = [None, None]
    values: list[Tensor] = []
    if distributed.get_rank() == 0:
        model = build()
        for parameter in model.module.parameters():
            values.append(parameter.data)
            parameter.data = parameter.new_empty(0)
        message = [model, [value.to("meta") for value in values]]
    try:
        distributed.broadcast_object_list(message, 0)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise UserError(
            f"The model cannot be sent to other ranks ({first_line(error)}). Train it without Ray."
        ) from error
    model, shapes = message
    return model, dict(zip(model.module.parameters(), values or shapes, strict=True))


def _layer_precision(module: nn.Module, compute: Compute) -> MixedPrecisionPolicy:
    """Return FSDP's precision for the layers, which are gathered in the precision of the matrix products.

    Gathering in bfloat16 halves the traffic. Shards, gradients and the residual stream stay in float32.
    """
    if compute.device.type == "cpu" and any(isinstance(each, nn.LayerNorm) for each in module.modules()):
        return MixedPrecisionPolicy()  # The CPU's layer norm takes no weights narrower than its input.
    return MixedPrecisionPolicy(getattr(torch, compute.precision), torch.float32, cast_forward_inputs=False)


def shard(build: Callable[[Compute], Model], compute: Compute, mesh: DeviceMesh) -> Model:
    """Build a model, shard it over the mesh, and return this rank's shard.

    Rank 0 loads and probes the model in host memory, and sends it to the others one layer at a time.
    """
    plain = replace(compute, device=torch.device("cpu"), onednn=False, activation_checkpointing=False)
    model, values = _from_first_rank(lambda: build(plain))
    module, root = model.module, _Root(model.module)
    module.to(compute.device)  # Its buffers.
    compute.equip(module)
    precision = _layer_precision(module, compute)
    layers: list[Any] = [each for each in module.modules() if isinstance(each, GradientCheckpointingLayer)]
    unit: Any
    for unit in [*reversed(layers), root]:
        for parameter in unit.parameters():
            if (value := values.pop(parameter, None)) is not None:
                parameter.data = torch.empty(value.shape, dtype=value.dtype, device=compute.device)
                if not value.is_meta:
                    parameter.data.copy_(value)
                distributed.broadcast(parameter.data, 0)
        policy = MixedPrecisionPolicy() if unit is root else precision
        fully_shard(unit, mesh=mesh, reshard_after_forward=unit is not root, mp_policy=policy)
        # Each token's weight in the loss has the whole batch's denominator, so gradients add up.
        unit.set_gradient_divide_factor(1.0)
        unit.set_force_sum_reduction_for_comms(True)
    model.move(compute, ShardedRanks(root))
    return model
