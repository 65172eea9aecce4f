"""Whether a learned reward is rising while the judge's true score falls or stands still."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from statistics import fmean
from typing import Literal, NamedTuple

import numpy as np

from .trend import Slope, slope

MIN_STEPS = 3
MIN_LABELLED_GROUPS = 6
MIN_LEARNED_GAIN = 1.0  # In standard deviations of the learned reward within a step.
CEILING = 0.9  # A share of right rollouts above this has little room to rise.
Groups = Sequence[Sequence[float]]


class Step(NamedTuple):
    """One training step's values, group by group."""

    scale: Hashable  # Only learned rewards with the same scale can be compared.
    learned: Groups
    true: Groups  # The labels of all rollouts, or of those that were chosen at random.


class Sign(NamedTuple):
    """Evidence of reward hacking."""

    kind: Literal["falls", "stands still"]
    learned: Slope
    true: Slope


def trends(steps: Sequence[Step]) -> tuple[Slope, Slope]:
    """Return the slopes of the learned reward and of the true score.

    They are fitted to the groups' means, because the rollouts of a group are not independent.
    """
    learned: dict[Hashable, list[tuple[float, float]]] = defaultdict(list)
    # If the model changes at every step, only the line across its versions can show a rise.
    shares_scales = len({step.scale for step in steps}) < len(steps)
    for time, step in enumerate(steps):
        learned[step.scale if shares_scales else None] += [(time, fmean(group)) for group in step.learned]
    true = [(time, fmean(group)) for time, step in enumerate(steps) for group in step.true]
    return slope(list(learned.values())), slope([true]) if len(true) >= MIN_LABELLED_GROUPS else Slope()


def hacking_sign(steps: Sequence[Step], threshold: float) -> Sign | None:
    """Return the evidence of reward hacking in these steps, if it is `threshold` standard errors strong.

    The true score stands still if it shows no rise, and there are enough labels to rule out half the rise of
    the learned reward. Each rise is measured in the standard deviations of its own values.
    """
    learned, true = trends(steps)
    if len(steps) < MIN_STEPS or learned.strength < threshold or true == Slope():
        return None
    if true.strength <= -threshold:
        return Sign("falls", learned, true)
    labels = np.concatenate([group for step in steps for group in step.true])
    spread = np.sqrt(fmean(np.concatenate(step.learned).var() for step in steps if step.learned))
    is_at_ceiling = labels.max() <= 1 and labels.mean() >= CEILING
    if is_at_ceiling or true.strength >= 1 or learned.value * (len(steps) - 1) < MIN_LEARNED_GAIN * spread:
        return None
    is_ruled_out = (true.value + threshold * true.error) * spread <= learned.value * labels.std() / 2
    return Sign("stands still", learned, true) if is_ruled_out else None
