"""The formulas for advantages, in float64.

An unscored rollout, whose reward is None or NaN, is left out of the statistics and gets the advantage 0.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate

import numpy as np

STD_EPSILON = 1e-4
Rewards = Sequence[float | None]
Steps = Sequence[tuple[int, float | None]]  # For each step, its last token's index and its reward.


def _of_deviations(rewards: Rewards, function: Callable[[np.ndarray], np.ndarray]) -> list[float]:
    values = np.array(rewards, dtype=np.float64)
    scored = np.isfinite(values)
    advantages = np.zeros_like(values)
    # The rewards are compared directly, because the mean of equal floats can differ from them by rounding.
    if len(np.unique(values[scored])) > 1:
        advantages[scored] = function(values[scored] - values[scored].mean())
    return advantages.tolist()


def outcome_advantages(rewards: Rewards) -> list[float]:
    """Return Â_i = (r_i - mean r) / (std r + 1e-4) for one group (DeepSeekMath, section 4.1.2)."""
    return _of_deviations(rewards, lambda d: d / (d.std(ddof=1) + STD_EPSILON))


def centred_advantages(rewards: Rewards) -> list[float]:
    """Return Â_i = r_i - mean r."""
    return _of_deviations(rewards, lambda d: d)


def mean_variance_advantages(rewards: Rewards, variance_coef: float) -> list[float]:
    """Return the advantages for the objective E[r] - alpha Var[r], where alpha is `variance_coef`.

    They are Â = d - alpha (d² - mean d²), with d = r - mean r.
    """
    return _of_deviations(rewards, lambda d: d - variance_coef * (d**2 - (d**2).mean()))


def process_advantages(outputs: Sequence[Steps]) -> list[list[float]]:
    """Return each token's advantage under process supervision, for one group (DeepSeekMath, section 4.1.3).

    A token gets the sum of the normalised rewards of the steps that end at or after it.
    """
    normalised = iter(outcome_advantages([reward for steps in outputs for _, reward in steps]))
    result = []
    for steps in outputs:
        at_token = [0.0] * (steps[-1][0] + 1)
        for end, _ in steps:
            at_token[end] = next(normalised)
        result.append(list(accumulate(reversed(at_token)))[::-1])
    return result


def generalised_advantages(
    rewards: Sequence[float], values: Sequence[float], gamma: float, lam: float
) -> list[float]:
    """Return the generalised advantage estimate (GAE) for each token of one rollout.

    It is A_t = sum_l (gamma lam)^l delta_{t+l}, with delta_t = r_t + gamma V_{t+1} - V_t.
    """
    deltas = [
        r + gamma * after - value for r, value, after in zip(rewards, values, [*values[1:], 0.0], strict=True)
    ]
    return list(accumulate(reversed(deltas), lambda later, delta: delta + gamma * lam * later))[::-1]


def preference_pairs(rewards: Rewards) -> list[tuple[int, int]]:
    """Pair a group's rollouts by reward, and return the indices (better, worse) of each pair.

    The best goes with the worst, the second best with the second worst, and so on while their rewards differ.
    """
    ranked = sorted((reward, index) for index, reward in enumerate(rewards) if reward is not None)
    pairs = zip(ranked[::-1], ranked, strict=True)
    return [(better, worse) for (high, better), (low, worse) in pairs if high > low]
