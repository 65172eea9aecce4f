"""How well scores put right outputs above wrong ones. A tie counts half."""

from collections.abc import Iterable, Sequence

import numpy as np

Scored = Sequence[tuple[float, bool]]  # (score, correct)


def _wins_and_pairs(outputs: Scored) -> tuple[float, int]:
    right = np.array([score for score, correct in outputs if correct])
    wrong = np.sort([score for score, correct in outputs if not correct])
    below, not_above = np.searchsorted(wrong, right, "left"), np.searchsorted(wrong, right, "right")
    return float((below + not_above).sum()) / 2, len(right) * len(wrong)


def pair_accuracy(groups: Iterable[Scored]) -> tuple[float | None, int]:
    """The share of (right, wrong) pairs within a group that are in order, and how many pairs there are."""
    counts = [_wins_and_pairs(group) for group in groups]
    pairs = sum(pairs for _, pairs in counts)
    return (sum(wins for wins, _ in counts) / pairs if pairs else None), pairs


def auc(outputs: Scored) -> float | None:
    """The area under the ROC curve: the same share, over all pairs."""
    return pair_accuracy([outputs])[0]
