"""Pairing a group's labelled rollouts, for a reward model to learn which of two is better."""

import random
from collections.abc import Sequence
from itertools import cycle, islice, permutations

MAX_PAIRS_PER_ROLLOUT = 4


def pairs_across_the_middle(labels: Sequence[float]) -> list[tuple[int, int]]:
    """Pair the rollouts above the middle of the labels' range with the others, as (better, worse) indices.

    Each rollout is used once, except that those of the smaller side are used again.
    """
    middle = (max(labels, default=0) + min(labels, default=0)) / 2
    better = [index for index, label in enumerate(labels) if label > middle]
    worse = [index for index, label in enumerate(labels) if label <= middle]
    return list(islice(zip(cycle(better), cycle(worse)), max(len(better), len(worse))))


def pairs_by_grade(labels: Sequence[float], generator: random.Random) -> list[tuple[int, int]]:
    """Pair any two rollouts whose labels differ. A large group gives only a random draw of its pairs."""
    pairs = [(a, b) for a, b in permutations(range(len(labels)), 2) if labels[a] > labels[b]]
    return sorted(generator.sample(pairs, min(len(pairs), MAX_PAIRS_PER_ROLLOUT * len(labels))))
