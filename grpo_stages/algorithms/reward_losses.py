"""The reward model's losses. Each returns one value per example."""

from torch import Tensor
from torch.nn import functional


def bradley_terry(chosen_scores: Tensor, rejected_scores: Tensor, sure: Tensor | float = 1.0) -> Tensor:
    """Return the pairwise loss, -log sigmoid(chosen - rejected). A pair is right with the chance `sure`."""
    margin = chosen_scores - rejected_scores
    return -functional.logsigmoid(margin) + (1 - sure) * margin


def cross_entropy(scores: Tensor, correct: Tensor) -> Tensor:
    """Return the pointwise loss. The scores are logits, and `correct` holds targets from 0 to 1."""
    return functional.binary_cross_entropy_with_logits(scores, correct.to(scores), reduction="none")
