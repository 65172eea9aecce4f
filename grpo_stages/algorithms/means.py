"""Small statistics over values of which some are unknown."""

from collections.abc import Iterable


def mean(values: Iterable[float | None]) -> float | None:
    """Of the values that are known."""
    known = [value for value in values if value is not None]
    return sum(known) / len(known) if known else None
