"""Adding reward sources up, and reading a step's stored scores."""

from collections.abc import Sequence

from ....storage import Artifact, Row
from ...config import Reward
from ...core.rollouts import Rollouts
from ...rewards.outputs import RewardValue

MAX_REWARD = 1e15  # Each term is clipped to this, so that its square still fits in a float32.


def total_reward(
    rewards: Sequence[Reward], values: Sequence[RewardValue], limit: float = MAX_REWARD
) -> float | None:
    """Return the weighted sum of one rollout's reward sources, or None if the rollout is unscored.

    A source that does not apply, or that returned NaN, is left out. If a source failed, or none applies, the
    rollout is unscored.
    """
    if any(value.number is None and value.has_failed for value in values):
        return None
    terms = [
        max(-limit, min(limit, r.weight * value.number))
        for r, value in zip(rewards, values, strict=True)
        if value.number is not None
    ]
    return sum(terms) if terms else None


def score_rows(
    batch: Rollouts,
    rewards: Sequence[Reward],
    columns: dict[str, list[RewardValue]],
    limit: float = MAX_REWARD,
) -> list[Row]:
    """Return the rows of a `scores` table, from a labelled batch and each reward's values."""
    return [
        {"rollout_id": batch.rollout_id[index], "label": batch.label[index], "correct": batch.correct[index]}
        | {"reward": total_reward(rewards, values, limit)}
        | {name: value.number for name, value in zip(columns, values, strict=True)}
        for index, values in enumerate(zip(*columns.values(), strict=True))
    ]


def weighted_sum(rewards: Sequence[Reward], scores: Row) -> float | None:
    """Return the weighted sum of these sources' columns in a row of the `scores` table."""
    return total_reward(rewards, [RewardValue(scores[reward.score_column]) for reward in rewards])


def learned_reward(rewards: Sequence[Reward], scores: Row) -> float | None:
    """Return the part of a rollout's reward that comes from models, or None if no model scored it."""
    return weighted_sum([reward for reward in rewards if reward.is_learned], scores)


def read_scored(rollouts: Artifact, scores: Artifact) -> Rollouts:
    """Read a step's rollouts with their rewards, verdicts and any rewards for reasoning steps."""
    batch = Rollouts.read(rollouts).join(scores, "scores", ["reward", "correct"])
    if "steps" in scores.table_names:
        steps: dict[str, list[Row]] = {rollout_id: [] for rollout_id in batch.rollout_id}
        for step in scores.rows("steps"):
            steps[step["rollout_id"]].append(step)
        batch.step_ends = [[step["end_token"] for step in own] for own in steps.values()]
        batch.step_rewards = [[step["reward"] for step in own] for own in steps.values()]
    return batch
