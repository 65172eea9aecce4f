"""Limiting a distribution to its likeliest tokens: min-p, top-k and top-p."""

import math

import torch
from torch import Tensor

from ..protocols import Truncation


def truncated(logprobs: Tensor, truncation: Truncation) -> Tensor:
    """Return the log-probs [rows, vocabulary] with minus infinity for the tokens that are cut off."""
    min_p, top_k, top_p = truncation
    if min_p:
        logprobs = logprobs.masked_fill(
            logprobs < logprobs.amax(-1, keepdim=True) + math.log(min_p), -torch.inf
        )
    if 0 < top_k < logprobs.shape[-1]:
        logprobs = logprobs.masked_fill(logprobs < logprobs.topk(top_k).values[:, -1:], -torch.inf)
    if top_p < 1:
        ascending, order = logprobs.sort(stable=True)
        is_cut = ascending.softmax(-1).cumsum(-1, dtype=torch.float64) <= 1 - top_p
        is_cut[:, -1] = False
        logprobs = logprobs.masked_fill(is_cut.scatter(1, order, is_cut), -torch.inf)
    return logprobs


def log_kept_mass(logits: Tensor, temperature: float, truncation: Truncation) -> Tensor:
    """Return, for each row, the log of the probability that the kept tokens have together."""
    return truncated((logits.float() / temperature).log_softmax(-1), truncation).logsumexp(-1)
