"""The settings that limit how many rollouts the judge is asked about."""

from typing import Annotated, Literal

from pydantic import Field

from ..fields import AtRoundStart, Count, MayChange, Section, Share

DEFAULT_SHARE = 0.1


class Labels(Section):
    """A budget for the judge, which then sees only chosen rollouts. See docs/reference/labels.md."""

    share: MayChange[Annotated[float, Field(gt=0, le=1)] | None] = None
    """How many rollouts the judge may label for the reward model, as a share of the planned training
    rollouts. Evaluation's labels are not part of this share. The default is 0.1, or 1 with a `limit`."""
    limit: MayChange[Count | None] = None
    """The most rollouts that judges are asked about in the whole run, evaluation included."""
    initial_share: Share | None = None
    """The part of the budget that round 0 spends on the first reward model. The default is 0.2, or 0.8 if
    that model is never retrained."""
    per_group: Count = 4
    """How many rollouts of a group are labelled together, so that they can form pairs. A judge that
    `ranks` gets whole groups."""
    choice: MayChange[Literal["random", "favourites"]] = "random"
    """Which rollouts are labelled: `random` ones, or `favourites`. With `favourites`, about half of the
    groups give the rollouts that the reward model scores highest."""
    every_steps: Annotated[Count | None, AtRoundStart()] = None
    """The judge is asked after this many steps, and before each retraining. The default is 1. People are
    by default asked only before each retraining."""

    @property
    def effective_share(self) -> float:
        """The share, with its default filled in."""
        return self.share or (1.0 if self.limit else DEFAULT_SHARE)
