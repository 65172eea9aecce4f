"""Arithmetic that never repeats, as that of a GPU's kernels."""

from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch

from grpo_flow.grpo_stages.engines.devices.compute import Compute
from grpo_flow.grpo_stages.engines.training import learner

_generator = torch.Generator()


@contextmanager
def noisy_gradients(seed=None):
    """Every gradient is off in its last bits, each time in another way. The run is told so."""
    step, choose = learner.clipped_step, Compute.choose
    if seed is not None:
        _generator.manual_seed(seed)

    def noisy(optimizer, max_grad_norm):
        for parameter in optimizer.param_groups[0]["params"]:
            parameter.grad.mul_(1 + 1e-5 * torch.randn(parameter.shape, generator=_generator))
        return step(optimizer, max_grad_norm)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(learner, "clipped_step", noisy)
        patch.setattr(Compute, "choose", lambda settings: replace(choose(settings), deterministic=False))
        yield
