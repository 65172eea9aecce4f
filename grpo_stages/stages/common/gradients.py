"""Computing one batch's gradient, with the method's loss or the user's own."""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace

from torch import Tensor

from ...algorithms.losses import GrpoLoss, linearised
from ...core.rollouts import Rollouts
from ...engines.protocols import Learner
from ...rewards.functions.plugins import Plugin
from .sampling import episodes


def users_loss(function: Plugin, loss: GrpoLoss, logprobs: Tensor) -> Tensor:
    """Call the user's loss, and give it the tensors of the method's loss."""
    old = logprobs.detach() if loss.old_logprobs is None else loss.old_logprobs
    shown = {key: getattr(loss, key) for key in ("advantages", "weights", "lengths", "groups")}
    reference = loss.reference(logprobs)
    value = function(logprobs, SimpleNamespace(old_logprobs=old, reference_logprobs=reference, **shown))
    if not isinstance(value, Tensor) or value.ndim or value.requires_grad != logprobs.requires_grad:
        raise function.mistake(
            f"must return a scalar tensor that depends on the log-probs, not {repr(value)[:80]}"
        )
    return value


def backward(
    learner: Learner, batch: Rollouts, loss: GrpoLoss, own: Plugin | None, temperature: float, budget: int
) -> Tensor:
    """Leave the batch's gradient in the learner, and return the log-probs. `own` is the user's loss."""
    if loss.by_token and own is None:
        return learner.backward(episodes(batch), loss, temperature, budget)
    whole = partial(users_loss, own, loss) if own else loss
    linear = linearised(whole, learner.logprobs(episodes(batch), temperature, budget))
    linear = replace(linear, entropy_weight=loss.entropy_weight)
    return learner.backward(episodes(batch), linear, temperature, budget)
