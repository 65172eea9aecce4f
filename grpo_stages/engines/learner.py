"""The policy and its optimizer, in this process."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from grpo_flow.grpo_stages.config import Optimizer
from grpo_flow.grpo_stages.engines.adapters import save_trainable, trainable
from grpo_flow.grpo_stages.engines.causal_model import CausalModel
from grpo_flow.grpo_stages.engines.critic import ValueModel
from grpo_flow.grpo_stages.engines.digest import weights_digest
from grpo_flow.grpo_stages.engines.loading import quiet_transformers
from grpo_flow.grpo_stages.engines.protocols import Episode, TokenLoss


def clipped_step(optimizer: torch.optim.Optimizer, max_grad_norm: float) -> float:
    """Step, unless the gradient is not finite, and clear it. Returns its norm before clipping."""
    norm = torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], max_grad_norm).item()
    if math.isfinite(norm):
        optimizer.step()
    optimizer.zero_grad()
    return norm


class TorchLearner:
    def __init__(
        self,
        model: CausalModel,
        optimizer_file: Path | None = None,
        make_critic: "Callable[[], TorchLearner] | None" = None,
    ) -> None:
        self._make_critic = make_critic
        self._critic: TorchLearner | None = None
        self._model = model
        self._parameters = trainable(model.module)
        self._optimizer = torch.optim.AdamW(self._parameters.values(), fused=True)
        self._digest: str | None = None
        for key, value in (load_file(optimizer_file) if optimizer_file else {}).items():
            name, _, slot = key.rpartition("/")
            self._optimizer.state[self._parameters[name]][slot] = value.to(model.compute.device, copy=True)

    @property
    def has_critic(self) -> bool:
        return self._critic is not None

    def critic(self) -> "TorchLearner":
        if self._critic is None:
            assert self._make_critic is not None
            self._critic = self._make_critic()
        return self._critic

    def logprobs(self, episodes: Sequence[Episode], temperature: float, token_budget: int) -> Tensor:
        return self._model.logprobs(episodes, temperature, token_budget)

    def backward(
        self, episodes: Sequence[Episode], loss: TokenLoss, temperature: float, token_budget: int
    ) -> Tensor:
        self._optimizer.zero_grad()
        with self._model.compute.repeatable():
            return self._model.backward(episodes, loss, temperature, token_budget)

    def step(self, optimizer: Optimizer, learning_rate: float) -> float:
        self._digest = None
        self._optimizer.param_groups[0].update(
            lr=learning_rate, betas=optimizer.betas, weight_decay=optimizer.weight_decay
        )
        return clipped_step(self._optimizer, optimizer.max_grad_norm)

    def weights_digest(self) -> str:
        if self._digest is None:
            self._digest = weights_digest(self._model.module)
        return self._digest

    def save_weights(self, folder: Path) -> None:
        if self._model.adapted is not None or isinstance(self._model, ValueModel):
            return save_trainable(self._model.module, folder)
        with quiet_transformers():
            self._model.module.save_pretrained(folder)

    def save_optimizer(self, file: Path) -> None:
        state = {
            f"{name}/{slot}": value.contiguous()
            for name, parameter in self._parameters.items()
            for slot, value in self._optimizer.state.get(parameter, {}).items()
        }
        save_file(state, file)

    def reset_optimizer(self) -> None:
        self._optimizer.state.clear()
