"""PPO's critic: the starting policy with a value head."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..devices.compute import Compute
from .causal_model import CausalModel, Predictions


class ValueModel(CausalModel):
    """A causal model that gives values in place of log-probs.

    A token's value is that of the state before the token. The value head starts at zero.
    """

    def __init__(self, module: Any, compute: Compute, adapted: Any = None) -> None:
        super().__init__(module, compute, adapted)
        module.value_head = nn.utils.skip_init(nn.Linear, self.head.width, 1, device=compute.device)
        for parameter in module.value_head.parameters():
            nn.init.zeros_(parameter)

    def _chunks(self, batch: Predictions, *_: Any, **__: Any) -> Iterator[tuple[Tensor, Tensor]]:
        values: Tensor = self.module.value_head(batch.hidden.to(torch.float32))[:, 0]
        yield values.index_select(0, batch.rows), batch.places
