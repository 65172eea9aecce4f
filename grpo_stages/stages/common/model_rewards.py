"""Rewards from models: one for each rollout, or one for each reasoning step."""

import math
from collections.abc import Sequence

from ....storage import Artifact
from ...core.rollouts import Rollouts
from ...engines.protocols import ScoringModel
from ...rewards.outputs import NAN, RewardInput, RewardValue
from ..stage import StageContext
from .reasoning_steps import steps_of


def model_values(
    context: StageContext, model: ScoringModel, outputs: Sequence[RewardInput], max_tokens: int, sigmoid: bool
) -> list[RewardValue]:
    """Score each rollout with a model. A score that is not finite becomes the error value `NAN`."""
    encoder = model.encoder.on(context.pinned.today())
    ids = [encoder.encode(output.prompt, output.text, max_tokens) for output in outputs]
    return [
        RewardValue((1 + math.tanh(score / 2)) / 2 if sigmoid else score) if math.isfinite(score) else NAN
        for score in model.score(ids, context.runtime.learner.token_budget)
    ]


def learned_values(
    context: StageContext,
    trained: Artifact,
    batch: Rollouts,
    outputs: Sequence[RewardInput],
    sigmoid: bool = False,
    delimiter: str | None = None,
) -> list[RewardValue]:
    """Score each rollout, or each of its steps, with the run's reward model and its training settings."""
    model, settings = context.reward_models.learned(trained), trained.manifest.settings
    if settings["step_delimiter"] is None:
        return model_values(context, model, outputs, settings["max_tokens"], sigmoid)
    # A step's reward is the score of the rollout up to its end. A causal model computes them as one path.
    steps = steps_of(context.pinned.tokenizer, batch, delimiter or settings["step_delimiter"])
    prefixes = [
        output._replace(text=step.prefix) for output, own in zip(outputs, steps, strict=True) for step in own
    ]
    values = iter(model_values(context, model, prefixes, settings["max_tokens"], sigmoid))
    return [RewardValue.of_steps([next(values).number for _ in own]) for own in steps]
