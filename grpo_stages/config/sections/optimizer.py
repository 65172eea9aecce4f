"""The settings of the policy's optimizer, and of its warm start."""

from typing import Literal, Self

from pydantic import model_validator

from ..fields import BelowOne, Count, CountOrZero, NonNegative, Positive, Section, Share, added


class Optimizer(Section):
    """The policy's AdamW, and the schedule of its learning rate."""

    learning_rate: NonNegative = 1e-6
    """The learning rate at its peak."""
    betas: tuple[BelowOne, BelowOne] = (0.9, 0.999)
    """The decay rates of AdamW's two moments."""
    weight_decay: NonNegative = 0.0
    """AdamW's weight decay."""
    max_grad_norm: Positive = 1.0
    """A gradient with a larger norm is scaled down to this one."""
    warmup_steps: CountOrZero = 0
    """How many steps the learning rate takes to rise to its peak."""
    warmup_ratio: Share = added(0.0)
    """The warm-up as a share of the run's planned steps. It replaces `warmup_steps`."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the rate falls after the warm-up: `constant`, `linear` or `cosine`."""
    decay_steps: Count | None = None
    """How many steps the rate takes to fall. The default is the rest of the steps that are planned when the
    run starts. Adding rounds later changes neither this nor the warm-up."""
    decay_after: CountOrZero = added(0)
    """The rate begins to fall after this many steps of the run, or after the warm-up if that is longer. If
    you add a schedule between rounds, this is set to the number of steps that the run has done."""
    final_fraction: Share = 0.1
    """The learning rate after it has fallen, as a share of its peak."""

    @model_validator(mode="after")
    def _horizon(self) -> Self:
        if self.schedule == "constant" and self.decay_steps is not None:
            raise ValueError(
                "`decay_steps` needs a linear or cosine `schedule`; choose one, or set it to null"
            )
        return self


class Sft(Section):
    """A warm start, by supervised fine-tuning on the training prompts' solutions."""

    steps: Count = 100
    """How many optimizer steps it takes."""
    batch_size: Count = 16
    """How many solutions each step learns from."""
    learning_rate: Positive = 2e-5
    """The peak learning rate. It warms up for a tenth of the steps, and then falls along a cosine."""
