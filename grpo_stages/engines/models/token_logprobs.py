"""The log-probs of chosen tokens, with a backward pass that needs no second array of vocabulary width."""

from typing import Any

import torch
from torch import Tensor


class _TokenLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, logits: Tensor, rows: Tensor, targets: Tensor, temperature: float) -> Tensor:
        logprobs = (logits if temperature == 1 else logits / temperature).log_softmax(-1)
        context.state = logprobs, rows, targets, temperature
        return logprobs[rows, targets]

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        """Apply d log p(target) / d logits = (one-hot - p) / temperature, in the memory of the log-probs."""
        logprobs, rows, targets, temperature = context.state
        del context.state
        gradient = gradient / temperature
        by_row = gradient.new_zeros(len(logprobs)).index_add_(0, rows, gradient)
        result = logprobs.exp_().mul_(-by_row[:, None])
        return result.index_put_((rows, targets), gradient, accumulate=True), None, None, None


def token_logprobs(logits: Tensor, rows: Tensor, targets: Tensor, temperature: float) -> Tensor:
    """Return the log-prob of each token `targets[i]` under the logits `logits[rows[i]]`.

    A row may appear more than once, because a node where a prefix tree branches predicts several tokens.
    """
    return _TokenLogprobs.apply(logits.float(), rows, targets, temperature)
