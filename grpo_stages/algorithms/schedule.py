"""The learning rate as a function of the step."""

import math

from ..config import Optimizer


def learning_rate(optimizer: Optimizer, steps_before: int) -> float:
    """Return the learning rate of the step that follows `steps_before` earlier ones.

    The rate rises linearly to its peak. With `decay_steps`, it then falls to `final_fraction` of the peak,
    and stays there.
    """
    if steps_before < optimizer.warmup_steps:
        return optimizer.learning_rate * (steps_before + 1) / optimizer.warmup_steps
    if optimizer.decay_steps is None:
        return optimizer.learning_rate
    falling = max(0, steps_before - max(optimizer.warmup_steps, optimizer.decay_after))
    progress = min(falling / optimizer.decay_steps, 1.0)
    left = 1 - progress if optimizer.schedule == "linear" else (1 + math.cos(math.pi * progress)) / 2
    return optimizer.learning_rate * (optimizer.final_fraction + (1 - optimizer.final_fraction) * left)
