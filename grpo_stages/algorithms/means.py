"""The mean of values of which some may be None."""

import math
from collections.abc import Iterable


def mean(values: Iterable[float | None]) -> float | None:
    """Return the mean of the values that are not None, or None if there are no such values."""
    known = [value for value in values if value is not None]
    if known and math.isinf(sum(known)):
        return sum(value / len(known) for value in known)
    return sum(known) / len(known) if known else None
