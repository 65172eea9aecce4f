"""The settings that save work and waiting: which prompts are sampled, and which stages overlap."""

from typing import Annotated

from pydantic import Field

from ..fields import Count, CountOrZero, MayChange, NonNegative, Section


class Curriculum(Section):
    """Spends the sampling on prompts whose rewards differ. See docs/guides/speed.md#the-curriculum."""

    patience: Count = 2
    """A prompt rests, which means that it is mostly skipped, once all rollouts in this many of its groups in
    a row have got the same reward."""
    retry: Annotated[float, Field(ge=0.01, le=1)] = 0.1
    """The chance that a resting prompt is sampled when its turn comes. With 1, no prompt rests."""
    first_rollouts: Annotated[int, Field(ge=2)] | None = None
    """A group is given up if this many of its first rollouts get the same reward. The default is half of the
    group. If it equals the group's size, no group is given up."""
    max_factor: Annotated[float, Field(ge=1, le=64)] = 4.0
    """A step tries new prompts until `prompts_per_step` groups have a signal, but at most this many times
    `prompts_per_step` of them. With 1, no batch is refilled."""
    tolerance: NonNegative = 0.0
    """Rewards count as the same if they differ by at most this much. Raise it if a small reward, such as one
    for length, makes every group differ."""


class Overlap(Section):
    """Which stages run at the same time. See docs/guides/speed.md#less-waiting."""

    lag: Annotated[CountOrZero, Field(le=16)] = 0
    """How many steps ahead of the updates the sampling and scoring run. Step n of a round is sampled by the
    policy after step n - 1 - `lag`, or by the one that began the round. This changes the gradient."""
    concurrent: MayChange[bool] = True
    """Whether rewards, judges and checkpoint writes run in the background. This changes no result."""
