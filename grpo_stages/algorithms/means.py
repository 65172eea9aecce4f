"""The mean of values of which some may be None."""

from collections.abc import Iterable


def mean(values: Iterable[float | None]) -> float | None:
    """Return the mean of the values that are not None, or None if there are no such values."""
    known = [value for value in values if value is not None]
    return sum(known) / len(known) if known else None
