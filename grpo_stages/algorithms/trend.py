"""Whether a series of noisy figures is rising or falling."""

import math
from collections.abc import Sequence

import numpy as np

Stretch = Sequence[tuple[float, float]]  # (time, value)


def trend(stretches: Sequence[Stretch]) -> float:
    """Return the least-squares slope divided by its standard error (its t statistic).

    The stretches share one slope, but each has its own intercept. The result is 0 if there are too few
    points, or if they do not vary.
    """
    points = [np.array(stretch, dtype=np.float64) for stretch in stretches if stretch]
    freedom = sum(map(len, points)) - len(points) - 1
    if freedom < 1:
        return 0.0
    times, values = np.concatenate([stretch - stretch.mean(0) for stretch in points]).T
    if not times.any() or all(np.ptp(stretch[:, 1]) == 0 for stretch in points):
        return 0.0
    slope = times @ values / (times @ times)
    variance = ((values - slope * times) ** 2).sum() / freedom / (times @ times)
    return float(slope / math.sqrt(variance)) if variance else math.copysign(math.inf, slope)
