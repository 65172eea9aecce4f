"""Rewards from models: one for each output, or one for each reasoning step."""

import math
from collections.abc import Sequence

from grpo_flow.grpo_stages.engines.protocols import ScoringModel
from grpo_flow.grpo_stages.reasoning_steps import split_steps
from grpo_flow.grpo_stages.rewards.functions import NAN, Value
from grpo_flow.grpo_stages.rewards.outputs import Output
from grpo_flow.grpo_stages.stage import Work
from grpo_flow.storage.artifact import Artifact, Row


def model_values(
    work: Work, model: ScoringModel, outputs: Sequence[Output], max_tokens: int, sigmoid: bool
) -> list[Value]:
    encoder = model.encoder.on(work.resident.today())
    ids = [encoder.encode(output.prompt, output.text, max_tokens) for output in outputs]
    return [
        Value((1 + math.tanh(score / 2)) / 2 if sigmoid else score) if math.isfinite(score) else NAN
        for score in model.score(ids, work.runtime.learner.token_budget)
    ]


def learned_values(
    work: Work,
    trained: Artifact,
    rollouts: Sequence[Row],
    outputs: Sequence[Output],
    sigmoid: bool = False,
    delimiter: str | None = None,
) -> list[Value]:
    """By the run's reward model, with the settings that it was trained with."""
    model, settings = work.resident.reward_model(trained), trained.manifest.settings
    if settings["step_delimiter"] is None:
        return model_values(work, model, outputs, settings["max_tokens"], sigmoid)
    # A step's reward is the score of the output up to its end. A causal model computes them as one path.
    steps = [
        split_steps(work.resident.tokenizer, row, delimiter or settings["step_delimiter"]) for row in rollouts
    ]
    prefixes = [
        output._replace(text=step.prefix) for output, own in zip(outputs, steps, strict=True) for step in own
    ]
    values = iter(model_values(work, model, prefixes, settings["max_tokens"], sigmoid))
    return [Value.of_steps([next(values).number for _ in own]) for own in steps]
