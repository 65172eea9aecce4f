"""Measure how far the policy has moved from the starting policy, which no reset of the reference hides."""

from ...storage import Artifact
from ..algorithms.means import mean
from ..config import Config, Section
from ..core.rollouts import Rollouts
from .common.sampling import episodes
from .stage import Stage, StageContext, Summary


class Settings(Section):
    """The settings of the `drift` stage."""

    temperature: float
    rollouts: int


def settings(config: Config) -> Settings:
    """Take this stage's settings from the config."""
    return Settings(temperature=config.sampling.temperature, rollouts=config.kl_rollouts)


def run(context: StageContext, settings: Settings, *, rollouts: Artifact, starting: Artifact) -> Summary:
    """Write log π(rollout) - log π₀(rollout) for evenly spaced rollouts. Their mean estimates the KL."""
    batch = Rollouts.read(rollouts)
    count = min(settings.rollouts, len(batch))
    batch = batch.take(number * len(batch) // count for number in range(count))
    model, budget = context.policies.starting(starting), context.runtime.learner.token_budget
    at_start = model.logprobs(episodes(batch), settings.temperature, budget).split(batch.trained_lengths)
    pairs = zip(batch.trained(batch.sampler_logprobs), at_start, strict=True)
    values = [sum(now) - sum(then.tolist()) for now, then in pairs]
    context.draft.write_columns("drift", batch.rollout_id, values)
    return {"kl_from_start": mean(values)}


DRIFT = Stage("drift", run, settings, ("policies",), is_optional=True, may_round=lambda *_: True)
