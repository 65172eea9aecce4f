"""Pass@K and similar rates for one prompt. Each is estimated from all n >= K rollouts that were sampled."""

import math
import random
from collections import defaultdict
from collections.abc import Hashable, Sequence
from itertools import combinations
from statistics import fmean

Z = 1.96
MAX_SUBSETS = 200


def pass_at_k(correct: Sequence[bool], k: int) -> float:
    """Return the chance that any of k rollouts is right, by the unbiased estimator of Chen et al. 2021."""
    return 1 - math.comb(len(correct) - sum(correct), k) / math.comb(len(correct), k)


def best_of_k(correct: Sequence[bool], scores: Sequence[float], k: int) -> float:
    """Return the chance that the highest-scored of k rollouts is right. Ties are broken at random."""
    total, below = 0.0, 0
    for score in sorted(set(scores)):
        tied = [right for right, each in zip(correct, scores, strict=True) if each == score]
        total += fmean(tied) * (math.comb(below + len(tied), k) - math.comb(below, k))
        below += len(tied)
    return total / math.comb(len(scores), k)


def majority_at_k(correct: Sequence[bool], answers: Sequence[Hashable | None], k: int) -> float:
    """Return the chance that the most common answer of k rollouts is right.

    Ties are broken at random, and an answer of None has no vote. If there are more than `MAX_SUBSETS` ways to
    choose k rollouts, that many are drawn with a fixed seed.
    """

    def vote(members: Sequence[int]) -> float:
        votes = defaultdict(list)
        for member in members:
            if answers[member] is not None:
                votes[answers[member]].append(correct[member])
        most = max(map(len, votes.values()), default=0)
        return fmean([fmean(voters) for voters in votes.values() if len(voters) == most] or [0])

    members, generator = range(len(correct)), random.Random(0)
    if math.comb(len(members), k) <= MAX_SUBSETS:
        return fmean(map(vote, combinations(members, k)))
    return fmean(vote(generator.sample(members, k)) for _ in range(MAX_SUBSETS))


def wilson_interval(values: Sequence[float]) -> tuple[float, float]:
    """Return the 95% Wilson interval for the mean of one value per prompt.

    It assumes values of 0 or 1, and is wider than it needs to be for values between them.
    """
    return wilson_bounds(fmean(values), len(values))


def wilson_bounds(p: float, n: float) -> tuple[float, float]:
    """Return the 95% Wilson interval for a share `p` of `n` independent trials."""
    centre, half = p + Z**2 / (2 * n), Z * math.sqrt(max(0, p * (1 - p)) / n + Z**2 / (4 * n**2))
    return max(0.0, (centre - half) / (1 + Z**2 / n)), min(1.0, (centre + half) / (1 + Z**2 / n))
