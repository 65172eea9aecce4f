"""The ways to turn a group's rewards into advantages. A method's recipe names one of them."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from typing import Literal

from ..config import Section
from ..core.rollouts import Rollouts
from . import advantages as formulas

# For each rollout of a group, one advantage for all its tokens, or one for each token.
Advantages = Sequence[float] | Sequence[list[float]]


class EstimatorSettings(Section):
    """The settings of `algorithm` that an estimator may read, and that the `advantage` stage records."""

    name: str
    variance_coef: float
    gamma: float
    gae_lambda: float
    kl_coef: float
    ppo_kl: Literal["reference_in_reward", "old_in_loss"]


def _normalised(group: Rollouts, settings: EstimatorSettings) -> Advantages:
    steps = group.steps
    return formulas.process_advantages(steps) if steps[0] else formulas.outcome_advantages(group.reward)


def _by_pairs(group: Rollouts, settings: EstimatorSettings) -> Advantages:
    """Give the better rollout of each pair +1 and the worse one -1, and set their `pair_id`."""
    signs = [0.0] * len(group)
    pair_ids: list[str | None] = [None] * len(group)
    is_given = group.sampler_logprobs[0] is None  # Then the group is one pair, with the chosen reply first.
    for better, worse in [(0, 1)] if is_given else formulas.preference_pairs(group.reward):
        signs[better], signs[worse] = 1.0, -1.0
        pair_ids[better] = pair_ids[worse] = group.rollout_id[better]
    group.pair_id = pair_ids
    return signs


def _by_gae(group: Rollouts, settings: EstimatorSettings) -> Advantages:
    """Run GAE over the tokens that the policy sampled. An unscored rollout gets zeros."""
    kl_coef = settings.kl_coef if settings.ppo_kl == "reference_in_reward" else None
    places = group.trained([range(len(ids)) for ids in group.completion_ids])
    old, reference, values = map(group.trained, (group.old_logprobs, group.reference_logprobs, group.values))
    result = []
    for index, (reward, steps) in enumerate(zip(group.reward, group.steps, strict=True)):
        rewards = [0.0] * len(places[index])
        if reward is None:
            result.append(rewards)
            continue
        if kl_coef:
            rewards = [-kl_coef * (a - b) for a, b in zip(old[index], reference[index], strict=True)]
        for end, value in steps or [(places[index][-1], reward)]:
            rewards[max(0, bisect_right(places[index], end) - 1)] += value or 0.0
        result.append(
            formulas.generalised_advantages(rewards, values[index], settings.gamma, settings.gae_lambda)
        )
    return group.on_all_tokens(result)


ESTIMATORS: dict[str, Callable[[Rollouts, EstimatorSettings], Advantages]] = {
    "one": lambda group, _: [1.0] * len(group),
    "correct": lambda group, _: [float(bool(correct)) for correct in group.correct],
    "pair": _by_pairs,
    "baseline": lambda group, _: group.over_baseline,
    "gae": _by_gae,
    "normalised": _normalised,
    "centred": lambda group, _: formulas.centred_advantages(group.reward),
    "mean_variance": lambda group, own: formulas.mean_variance_advantages(group.reward, own.variance_coef),
}
