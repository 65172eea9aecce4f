"""Whether a series of noisy figures is rising or falling."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

Stretch = Sequence[tuple[float, float]]  # (time, value)


class Slope(NamedTuple):
    """A least-squares slope, with its standard error."""

    value: float = 0.0
    error: float = math.inf

    @property
    def strength(self) -> float:
        """The slope divided by its standard error, which is its t statistic."""
        if self.error:
            return self.value / self.error
        return math.copysign(math.inf, self.value) if self.value else 0.0


def slope(stretches: Sequence[Stretch]) -> Slope:
    """Fit one slope to the stretches, each of which has its own intercept.

    With too few points, the slope is 0 and its error is infinite.
    """
    points = [np.array(stretch, dtype=np.float64) for stretch in stretches if stretch]
    freedom = sum(map(len, points)) - len(points) - 1
    if freedom < 1:
        return Slope()
    times, values = np.concatenate([stretch - stretch.mean(0) for stretch in points]).T
    if not times.any():
        return Slope()
    if all(np.ptp(stretch[:, 1]) == 0 for stretch in points):
        return Slope(0.0, 0.0)
    value = times @ values / (times @ times)
    return Slope(float(value), math.sqrt(((values - value * times) ** 2).sum() / freedom / (times @ times)))
