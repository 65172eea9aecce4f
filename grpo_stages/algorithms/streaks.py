"""For how long a prompt has given no signal."""

from statistics import fmean
from typing import NamedTuple

from .selection import Rewards, has_signal


class Streak(NamedTuple):
    """How many of a prompt's latest groups in a row have had one and the same reward throughout."""

    groups: int = 0
    reward: float | None = None

    def after(self, rewards: Rewards, tolerance: float) -> "Streak":
        """Return the streak after one more group. With fewer than two rewards, a group shows nothing."""
        scored = [reward for reward in rewards if reward is not None]
        if len(scored) < 2:
            return self
        if has_signal(scored, tolerance):
            return Streak()
        reward = scored[0] if tolerance == 0 else fmean(scored)
        goes_on = self.reward is not None and abs(reward - self.reward) <= tolerance
        return Streak(self.groups + 1 if goes_on else 1, reward)
