"""Group-relative advantages (DeepSeekMath, section 4.1.2)."""

from collections.abc import Sequence

import numpy as np

STD_EPSILON = 1e-4


def outcome_advantages(rewards: Sequence[float | None]) -> list[float]:
    """Â_i = (r_i - mean r) / (std r + 1e-4) for one group. An unscored output (None, NaN) gets 0."""
    values = np.array(rewards, dtype=np.float64)
    scored = np.isfinite(values)
    advantages = np.zeros_like(values)
    # Compared directly, since the mean of equal floats can miss them by a rounding error.
    if len(np.unique(values[scored])) > 1:
        known = values[scored]
        advantages[scored] = (known - known.mean()) / (known.std(ddof=1) + STD_EPSILON)
    return advantages.tolist()
