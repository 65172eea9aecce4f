"""Estimating the judge's mean score over all rollouts, from the labels of a random few."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from .pass_rates import Z, wilson_bounds


class Tally(NamedTuple):
    """Sums over sets of labels, each from one group. A set has `n` labels, whose sum is `y`."""

    sets: int = 0
    n: int = 0
    y: float = 0.0
    nn: int = 0
    ny: float = 0.0
    yy: float = 0.0
    is_share: bool = True  # Every label lies between 0 and 1.

    def plus(self, sets: Iterable[Sequence[float]]) -> "Tally":
        """Return the tally with these sets added."""
        count, n, y, nn, ny, yy, is_share = self
        for labels in filter(None, sets):
            size, total = len(labels), sum(labels)
            count, n, y = count + 1, n + size, y + total
            nn, ny, yy = nn + size * size, ny + size * total, yy + total * total
            is_share = is_share and all(0 <= label <= 1 for label in labels)
        return Tally(count, n, y, nn, ny, yy, is_share)

    def estimate(self) -> tuple[float | None, float | None, float | None]:
        """Return the mean label, and the ends of its 95% interval.

        Labels of one group are alike, so the variance comes from the differences between sets. For labels
        from 0 to 1 it gives an effective number of labels, with which the interval is Wilson's.
        """
        if self.sets < 2:
            return self.y / self.n if self.n else None, None, None
        mean = self.y / self.n
        spread = max(0.0, self.yy - 2 * mean * self.ny + mean * mean * self.nn)
        variance = spread / self.n**2 * self.sets / (self.sets - 1)
        if not self.is_share:
            return mean, mean - Z * math.sqrt(variance), mean + Z * math.sqrt(variance)
        effective = mean * (1 - mean) / variance if variance > 1e-12 else self.sets
        return mean, *wilson_bounds(mean, min(self.n, max(self.sets, effective)))
