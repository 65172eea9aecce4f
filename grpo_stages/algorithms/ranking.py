"""How well scores rank right rollouts above wrong ones. A tie counts as half right."""

from collections.abc import Iterable, Sequence

import numpy as np

Scored = Sequence[tuple[float, float]]  # (score, label). A label is 1 (right), 0 or a judge's grade.
MIN_LABELS, MIN_GROUPS = 20, 5  # Fewer cannot tell two models apart.
DRAWS = 200
# A model that is rejected by chance leaves a stale one in use, which the policy goes on to exploit.
SURE = 0.975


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
    """Return the share of (better, worse) pairs that the scores put in order, and the number of pairs.

    Only rollouts of the same group are paired. The share is None if there are no pairs.
    """
    counts = [_wins_and_pairs(group) for group in groups]
    pairs = sum(pairs for _, pairs in counts)
    return (sum(wins for wins, _ in counts) / pairs if pairs else None), pairs


def auc(outputs: Scored) -> float | None:
    """Return the area under the ROC curve, which is the pair accuracy with all rollouts in one group."""
    return pair_accuracy([outputs])[0]


def is_worse(before: Sequence[Scored], after: Sequence[Scored], *, pooled: bool, seed: int) -> bool:
    """Say whether new scores rank the same labelled groups worse than the old ones, beyond chance.

    The groups are drawn again with replacement, and the new scores must lose in nearly every draw. With
    `pooled` the measure is the AUC, and otherwise the accuracy on pairs within groups.
    """
    if sum(map(len, before)) < MIN_LABELS or len(before) < MIN_GROUPS:
        return False
    counts = np.random.default_rng(seed).multinomial(len(before), [1 / len(before)] * len(before), DRAWS)
    if not pooled:
        gains = [
            _wins_and_pairs(new)[0] - _wins_and_pairs(old)[0] for old, new in zip(before, after, strict=True)
        ]
        return bool((counts @ gains < 0).mean() >= SURE)

    def wins(groups: Sequence[Scored], draw: np.ndarray) -> float:
        return _wins_and_pairs(
            [each for group, n in zip(groups, draw, strict=True) for each in [*group] * n]
        )[0]

    return bool(np.mean([wins(after, draw) < wins(before, draw) for draw in counts]) >= SURE)
