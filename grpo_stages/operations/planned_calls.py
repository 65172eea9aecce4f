"""How many rollouts a run will ask its judges about."""

from collections.abc import Sequence

from ..config import Config
from ..stages.common.budget import Budget
from ..stages.common.reward_samples import MAX_HELDOUT_SHARE


def _without_budget(config: Config, train_size: int) -> int:
    """Return the questions about training rollouts, and about those sampled for the reward model."""
    is_reward = any(map(config.is_judge, config.rewards))  # Then the training rollouts are already counted.
    calls = 0 if is_reward else config.rounds * config.steps_per_round * config.rollouts_per_step
    if model := config.reward_model:
        heldout = min(model.heldout_prompts, int(MAX_HELDOUT_SHARE * train_size))
        initial = 0 if model.pairs else min(model.initial_prompts, train_size - heldout)
        calls += (initial + heldout * config.reward_model_trainings) * config.sampling.group_size
    return calls


def planned_calls(config: Config, train_size: int, test_sizes: Sequence[int]) -> dict[str, int]:
    """Return the number of questions for each use: `labels`, `evaluation` and `rewards`.

    With `labels`, a text that repeats is asked about once, so the run may ask fewer. The completions that
    label reasoning steps are not counted, since their number depends on the rollouts.
    """
    budget, steps = Budget.of(config), config.rounds * config.steps_per_round
    labels = budget.for_labels(steps, test_sizes) if config.labels else _without_budget(config, train_size)
    if config.labels and any(map(config.is_judge, config.rewards)):  # Only those of round 0 are new.
        labels = int(budget.initial_share * labels)
    return {
        "labels": labels if config.acting_judge else 0,
        "evaluation": budget.for_evaluation(steps, test_sizes),
        "rewards": budget.for_rewards(steps),
    }
