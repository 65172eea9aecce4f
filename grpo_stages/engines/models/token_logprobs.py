"""The log-probs of chosen tokens, with a backward pass that needs no second array of vocabulary width."""

from typing import Any

import torch
from torch import Tensor


class _TokenLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, logits: Tensor, rows: Tensor, targets: Tensor, temperature: float, entropy_weight: float
    ) -> Tensor:
        logprobs = (logits if temperature == 1 else logits / temperature).log_softmax(-1)
        context.state = logprobs, rows, targets, temperature, entropy_weight
        return logprobs[rows, targets]

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        """Apply d log p(target) / d logits = (one-hot - p) / temperature, in the memory of the log-probs."""
        logprobs, rows, targets, temperature, entropy_weight = context.state
        del context.state
        gradient = gradient / temperature
        factor = -gradient.new_zeros(len(logprobs)).index_add_(0, rows, gradient)[:, None]
        if entropy_weight:  # For the entropy H, d(-H) / d logits = p (log p + H) / temperature.
            each = torch.full_like(gradient, entropy_weight / temperature)
            weights = gradient.new_zeros(len(logprobs)).index_add_(0, rows, each)[:, None]
            finite = logprobs.clamp(min=-1e4)  # Some models give a token the logit minus infinity.
            entropy = -(logprobs.exp() * finite).sum(-1, keepdim=True)
            factor = finite.add_(entropy).mul_(weights).add_(factor)
        result = logprobs.exp_().mul_(factor)
        return result.index_put_((rows, targets), gradient, accumulate=True), None, None, None, None


def token_logprobs(
    logits: Tensor, rows: Tensor, targets: Tensor, temperature: float, entropy_weight: float = 0.0
) -> Tensor:
    """Return the log-prob of each token `targets[i]` under the logits `logits[rows[i]]`.

    A row may appear more than once, because a node where a prefix tree branches predicts several tokens. The
    backward pass adds the gradient of minus `entropy_weight` times the entropy at each token.
    """
    return _TokenLogprobs.apply(logits.float(), rows, targets, temperature, entropy_weight)
