"""A model and its optimizer, in this process: all of both, or one rank's shard."""

import math
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from ..devices.offload import OffloadedAdamW
from ..devices.ranks import whole
from ..models.adapters import trainable
from ..models.causal_model import CausalModel
from ..models.critic import ValueModel
from ..options import AdamWOptions
from ..protocols import Episode, MakeCritic, TokenLoss, Truncation, WithCritic
from . import checkpoints


def clipped_step(optimizer: torch.optim.Optimizer, max_grad_norm: float) -> float:
    """Clip the gradient, step unless it is not finite, and clear it. Return its norm before clipping."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    norm = whole(torch.nn.utils.clip_grad_norm_(parameters, max_grad_norm)).item()
    if math.isfinite(norm):
        optimizer.step()
    optimizer.zero_grad()
    return norm


class TorchLearner(WithCritic):
    """The `Learner` that trains a `CausalModel` with AdamW, in this process."""

    def __init__(
        self, model: CausalModel, stored_optimizer: Path | None = None, make_critic: MakeCritic = None
    ) -> None:
        super().__init__(make_critic)
        self.steps_begun = 0
        self._model = model
        parameters = trainable(model.module).values()
        self._optimizer = (
            OffloadedAdamW(parameters) if model.compute.offload else torch.optim.AdamW(parameters, fused=True)
        )
        self._digest: str | None = None
        if stored_optimizer is not None:
            checkpoints.load_optimizer(self._optimizer, model.module, stored_optimizer, model.ranks)
            self._release_moments()

    def _release_moments(self) -> None:
        if isinstance(self._optimizer, OffloadedAdamW):
            self._optimizer.release(list(self._optimizer.state))

    def logprobs(
        self,
        episodes: Sequence[Episode],
        temperature: float,
        token_budget: int,
        truncation: Truncation | None = None,
    ) -> Tensor:
        """Return the model's log-probs, or a critic's values, without computing a gradient."""
        return self._model.logprobs(episodes, temperature, token_budget, truncation)

    def backward(
        self, episodes: Sequence[Episode], loss: TokenLoss, temperature: float, token_budget: int
    ) -> Tensor:
        """Replace any earlier gradient with this batch's, and return the log-probs."""
        self._optimizer.zero_grad()
        with self._model.compute.repeatable():
            return self._model.backward(episodes, loss, temperature, token_budget)

    def step(self, optimizer: AdamWOptions, learning_rate: float) -> float:
        """Take one AdamW step, unless the gradient is not finite. Return its norm before clipping."""
        self.steps_begun += 1
        self._digest = None
        self._optimizer.param_groups[0].update(
            lr=learning_rate, betas=optimizer.betas, weight_decay=optimizer.weight_decay
        )
        return clipped_step(self._optimizer, optimizer.max_grad_norm)

    def weights_digest(self) -> str:
        """Return the digest of the weights, which is cached until the next step."""
        if self._digest is None:
            self._digest = self._model.weights_digest()
        return self._digest

    def save_weights(self, folder: Path) -> None:
        """Save a Hugging Face model folder, or only the trainable weights for LoRA and for a critic."""
        is_partial = self._model.adapted is not None or isinstance(self._model, ValueModel)
        save = checkpoints.save_trainable if is_partial else checkpoints.save_model
        save(self._model.module, folder, self._model.ranks)

    def save_optimizer(self, folder: Path) -> None:
        """Write AdamW's moments and step counts into the folder."""
        checkpoints.save_optimizer(self._optimizer, self._model.module, folder, self._model.ranks)
        self._release_moments()

    def reset_optimizer(self) -> None:
        """Discard AdamW's moments and step counts, and keep the weights."""
        self._optimizer.state.clear()
