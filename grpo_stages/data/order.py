"""Which prompts a step sees. It follows from the step's number, so a resume needs no cursor."""

from functools import lru_cache

import numpy as np

from ..core.seeds import derive_seed


@lru_cache(maxsize=2)
def _epoch_order(size: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng(derive_seed(seed, "epoch", epoch)).permutation(size)


def batch_rows(size: int, batch_size: int, batches_before: int, seed: int) -> list[int]:
    """Return one batch's row numbers, from an endless series of shuffled epochs over `size` rows."""
    places = range(batches_before * batch_size, (batches_before + 1) * batch_size)
    return [int(_epoch_order(size, seed, place // size)[place % size]) for place in places]
