"""Choosing the rollouts of a step that are worth training on, from their rewards alone."""

from collections.abc import Sequence
from statistics import pvariance
from typing import Self

from ..config import Config, Section

Rewards = Sequence[float | None]  # One group's. An unscored rollout has None.


def has_signal(rewards: Rewards, tolerance: float = 0.0) -> bool:
    """Say whether a group's rewards differ by more than `tolerance`."""
    scored = [reward for reward in rewards if reward is not None]
    return bool(scored) and max(scored) - min(scored) > tolerance


def most_varied(rewards: Rewards, count: int) -> list[int]:
    """Return the places of the `count` scored rollouts whose rewards have the highest variance.

    They are always some of the lowest and some of the highest (PODS, arXiv 2504.13818).
    """
    scored = sorted((reward, place) for place, reward in enumerate(rewards) if reward is not None)
    if len(scored) > count:
        splits = (scored[:low] + scored[len(scored) - count + low :] for low in range(1, count))
        scored = max(splits, key=lambda split: pvariance(reward for reward, _ in split))
    return sorted(place for _, place in scored)


class Selection(Section):
    """The settings that leave rollouts out of the update."""

    needs_signal: bool
    tolerance: float
    per_group: int | None

    @classmethod
    def of(cls, config: Config) -> Self | None:
        """Take these settings from a config. Return None if they would leave nothing out."""
        algorithm, curriculum = config.algorithm, config.curriculum
        if not config.selects_rollouts:
            return None
        return cls(
            needs_signal=algorithm.skip_no_signal or curriculum is not None,
            tolerance=curriculum.tolerance if curriculum else 0.0,
            per_group=algorithm.train_rollouts,
        )

    def places(self, rewards: Rewards) -> list[int]:
        """Return the places in a group of the rollouts to train on."""
        if self.needs_signal and not has_signal(rewards, self.tolerance):
            return []
        return most_varied(rewards, self.per_group) if self.per_group else list(range(len(rewards)))
