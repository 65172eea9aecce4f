"""How well scores put right outputs above wrong ones. A tie counts half."""

from collections.abc import Iterable, Sequence

import numpy as np

Scored = Sequence[tuple[float, float]]  # (score, label), where right is 1 and wrong 0, or a judge's grade.


def _wins_and_pairs(outputs: Scored) -> tuple[float, int]:
    scores, labels = np.array(outputs, dtype=np.float64).reshape(-1, 2).T
    wins, pairs = 0.0, 0
    for label in np.unique(labels):
        better, worse = scores[labels == label], np.sort(scores[labels < label])
        wins += (
            float((np.searchsorted(worse, better, "left") + np.searchsorted(worse, better, "right")).sum())
            / 2
        )
        pairs += len(better) * len(worse)
    return wins, pairs


def pair_accuracy(groups: Iterable[Scored]) -> tuple[float | None, int]:
    """The share of (better, worse) pairs within a group that are in order, and how many pairs there are."""
    counts = [_wins_and_pairs(group) for group in groups]
    pairs = sum(pairs for _, pairs in counts)
    return (sum(wins for wins, _ in counts) / pairs if pairs else None), pairs


def auc(outputs: Scored) -> float | None:
    """The area under the ROC curve: the same share, over all pairs."""
    return pair_accuracy([outputs])[0]
