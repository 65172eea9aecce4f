"""The settings that protect a run's progress: checkpoints, and the reward-hacking check."""

from typing import Annotated, Literal

from pydantic import Field

from ..fields import CountOrZero, MayChange, Positive, Section


class Checkpoint(Section):
    """When weights are stored, besides at each round's end and when the run stops.

    See docs/reference/runs.md.
    """

    every_steps: MayChange[CountOrZero] = 25
    """A checkpoint is written after this many steps of a round. 0 turns those off."""

    def is_due(self, step: int) -> bool:
        """Say whether a checkpoint follows this step of a round."""
        return self.every_steps > 0 and step % self.every_steps == 0


class RewardHacking(Section):
    """The check for a learned reward that rises while the true score does not.

    See docs/reference/monitoring.md.
    """

    action: MayChange[Literal["warn", "stop", "ignore"]] = "warn"
    """What the run does when it finds signs of reward hacking: `warn`, `stop` or `ignore`."""
    window_steps: MayChange[Annotated[int, Field(ge=3)]] = 32
    """How many of the latest steps the check looks at."""
    threshold: MayChange[Positive] = 3.0
    """How strong the trends of the learned reward and of the true score must each be, in standard errors."""
    kl_rollouts: MayChange[CountOrZero | None] = None
    """On how many of each step's rollouts the KL from the starting policy is measured. It keeps a frozen
    copy of that policy in memory. The default is 8 with `labels`, and otherwise 0."""
