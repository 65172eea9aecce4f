"""Splits a causal model at its vocabulary projection, whatever the architecture calls its parts."""

from typing import Any

import torch
from torch import Tensor, nn

from ....storage.errors import UserError


class OutputHead:
    """Runs a causal model in two parts: from tokens to hidden states, and from those to logits."""

    def __init__(self, module: Any, device: torch.device) -> None:
        self._module = module
        self._projection = module.get_output_embeddings()
        self.device = device
        if self._projection is None:
            raise UserError(
                f"{type(module).__name__} has no output embeddings. Choose a causal language model."
            )
        self._one_token = torch.ones(1, 1, dtype=torch.long, device=device)
        self._body_output: Any = None
        with torch.no_grad():
            with module.base_model.register_forward_hook(self._keep_body_output):
                width = self.hidden_states(input_ids=self._one_token, use_cache=False)[0].shape[-1]
            probe = 50 * torch.randn(2, width, generator=torch.Generator().manual_seed(0)).to(device)
            logits = self._logits_through_model(probe)
            # False where the model scales or caps its logits (Gemma 2, Granite, Cohere).
            self._projection_is_all = torch.equal(logits, self._projection(probe[None])[0])
        self.width: int = width
        self.vocabulary_size: int = logits.shape[-1]

    def _keep_body_output(self, body: nn.Module, _: Any, output: Any) -> None:
        if body is not self._module:
            self._body_output = output

    def move(self, device: torch.device, is_sharded: bool) -> None:
        """Switch to another device. Raise a `UserError` if the model is sharded and its head cannot be."""
        if is_sharded and not self._projection_is_all and self._body_output is None:
            # Each chunk of logits would run the layers, and the ranks have unequal numbers of chunks.
            raise UserError(f"{type(self._module).__name__} cannot be sharded. Train it without Ray.")
        self.device, self._one_token = device, self._one_token.to(device)
        for key, value in dict(self._body_output or {}).items():
            self._body_output[key] = value.to(device) if isinstance(value, Tensor) else value

    def hidden_states(self, **inputs: Any) -> tuple[Tensor, Any]:
        """Return the projection's input, [rows, tokens, width], and the model's output with empty logits."""
        captured = []

        def capture(_: nn.Module, arguments: tuple[Tensor]) -> Tensor:
            captured.append(arguments[0])
            return arguments[0][:, :0]

        with self._projection.register_forward_pre_hook(capture):
            output = self._module(**inputs)
        return captured[0], output

    def logits(self, hidden: Tensor) -> Tensor:
        """Turn hidden states [tokens, width] into logits [tokens, vocabulary], with any scaling or cap."""
        return self._projection(hidden) if self._projection_is_all else self._logits_through_model(hidden)

    def _logits_through_model(self, hidden: Tensor) -> Tensor:
        """Compute logits with the model's own forward pass, so that its code after the projection runs.

        Where possible, a stored output stands in for the layers, so that they do not run.
        """
        body = self._module.base_model
        try:
            if self._body_output is not None:
                body.forward = lambda *_, **__: self._body_output
            with self._projection.register_forward_pre_hook(lambda *_: hidden[None]):
                return self._module(input_ids=self._one_token, use_cache=False).logits[0]
        finally:
            vars(body).pop("forward", None)
