"""Reward-model losses, one value per example."""

from torch import Tensor
from torch.nn import functional


def bradley_terry(chosen_scores: Tensor, rejected_scores: Tensor) -> Tensor:
    return -functional.logsigmoid(chosen_scores - rejected_scores)


def cross_entropy(scores: Tensor, correct: Tensor) -> Tensor:
    return functional.binary_cross_entropy_with_logits(scores, correct.to(scores), reduction="none")
