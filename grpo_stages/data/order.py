"""Which prompts a step sees. It follows from how many were taken before, so a resume needs no cursor."""

import math
from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache

import numpy as np

from ..core.seeds import derive_seed


@lru_cache(maxsize=64)
def _epoch_order(size: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng(derive_seed(seed, "epoch", epoch)).permutation(size)


def batch_rows(size: int, batch_size: int, start: int, seed: int) -> list[int]:
    """Return one batch's row numbers, from place `start` in an endless series of shuffled epochs."""
    places = range(start, start + batch_size)
    return [int(_epoch_order(size, seed, place // size)[place % size]) for place in places]


def mixed_rows(sources: Sequence[tuple[int, float]], batch_size: int, start: int, seed: int) -> list[int]:
    """Return one batch's row numbers from sources that lie one after another, each with a size and a weight.

    The sources take turns in proportion to their weights, and each goes through epochs of its own.
    """
    weights = [Fraction(str(weight)) for _, weight in sources]
    rows = []
    for place in range(start, start + batch_size):
        offset = 0
        for index, (size, _) in enumerate(sources):
            share = weights[index] / sum(weights[index:])
            taken = math.ceil(place * share)  # Of the places before this one that no earlier source took.
            if math.ceil((place + 1) * share) > taken:
                rows.append(
                    offset + int(_epoch_order(size, derive_seed(seed, index), taken // size)[taken % size])
                )
                break
            place, offset = place - taken, offset + size
    return rows
