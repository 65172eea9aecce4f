"""Intervals for a mean over prompts, and a test of whether two models differ on the same prompts."""

import math
from collections.abc import Sequence
from statistics import fmean, stdev

import numpy as np

from .pass_rates import Z

DRAWS = 10_000


def mean_interval(values: Sequence[float]) -> tuple[float, float] | tuple[None, None]:
    """Return Student's 95% interval for a mean. Fewer than four values give none."""
    if (freedom := len(values) - 1) < 3:
        return None, None
    # The t quantile, by the Cornish-Fisher expansion.
    t = Z + (Z**3 + Z) / (4 * freedom) + (5 * Z**5 + 16 * Z**3 + 3 * Z) / (96 * freedom**2)
    t += (3 * Z**7 + 19 * Z**5 + 17 * Z**3 - 15 * Z) / (384 * freedom**3)
    half = t * stdev(values) / math.sqrt(len(values))
    return fmean(values) - half, fmean(values) + half


def share_difference_interval(differences: Sequence[float]) -> tuple[float, float]:
    """Return the 95% interval for the mean difference of two accuracies, after Agresti and Min 2005.

    It adds half a prompt of each of the four outcomes, so it does not shrink to a point if none differs.
    """
    count = len(differences) + 2
    centre = sum(differences) / count
    half = Z * math.sqrt(((sum(each**2 for each in differences) + 1) / count - centre**2) / count)
    return max(-1.0, centre - half), min(1.0, centre + half)


def sign_flip_p(differences: Sequence[float]) -> float:
    """Return how often a sum so far from 0 would come up if each difference had a random sign.

    For differences of one size this is McNemar's exact test. Otherwise signs are drawn, with a fixed seed.
    """
    values = np.array([each for each in differences if each])
    if len(set(np.abs(values))) <= 1:
        fewer = min(int((values > 0).sum()), int((values < 0).sum()))
        return min(1.0, 2 * sum(math.comb(len(values), k) for k in range(fewer + 1)) / 2 ** len(values))
    generator, observed = np.random.default_rng(0), abs(values.sum()) * (1 - 1e-9)
    sums = (values @ generator.choice([-1.0, 1.0], len(values)) for _ in range(DRAWS))
    return (1 + sum(bool(abs(total) >= observed) for total in sums)) / (1 + DRAWS)
