"""Splits a causal model at its vocabulary projection, whatever the architecture calls its parts."""

from typing import Any

import torch
from torch import Tensor, nn

from grpo_flow.storage.errors import UserError


class OutputHead:
    def __init__(self, module: Any, device: torch.device) -> None:
        self._module = module
        self._projection = module.get_output_embeddings()
        self.device = device
        if self._projection is None:
            raise UserError(
                f"{type(module).__name__} has no output embeddings. Choose a causal language model."
            )
        self._one_token = torch.ones(1, 1, dtype=torch.long, device=device)
        with torch.no_grad():
            width = self.hidden_states(input_ids=self._one_token, use_cache=False)[0].shape[-1]
            probe = 50 * torch.randn(2, width, generator=torch.Generator().manual_seed(0)).to(device)
            logits = self._logits_through_model(probe)
            # False where the model scales or caps its logits (Gemma 2, Granite, Cohere).
            self._projection_is_all = torch.equal(logits, self._projection(probe[None])[0])
        self.width: int = width
        self.vocabulary_size: int = logits.shape[-1]

    def hidden_states(self, **inputs: Any) -> tuple[Tensor, Any]:
        """What the projection would be given, [rows, tokens, width], and the model's output less logits."""
        captured = []

        def capture(_: nn.Module, arguments: tuple[Tensor]) -> Tensor:
            captured.append(arguments[0])
            return arguments[0][:, :0]

        with self._projection.register_forward_pre_hook(capture):
            output = self._module(**inputs)
        return captured[0], output

    def logits(self, hidden: Tensor) -> Tensor:
        """[tokens, width] -> [tokens, vocabulary]"""
        return self._projection(hidden) if self._projection_is_all else self._logits_through_model(hidden)

    def _logits_through_model(self, hidden: Tensor) -> Tensor:
        """Costs a pass over one token, and runs the model's own code after the projection."""
        with self._projection.register_forward_pre_hook(lambda *_: hidden[None]):
            return self._module(input_ids=self._one_token, use_cache=False).logits[0]
