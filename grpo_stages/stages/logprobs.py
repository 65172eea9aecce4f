"""Compute each token's log-prob under the reference. For PPO, add its old log-prob and its value."""

from ...storage import Artifact
from ..config import Config, Section
from ..core.rollouts import Rollouts
from ..engines.protocols import Reference
from .common.sampling import episodes
from .stage import Stage, StageContext, Summary


class Settings(Section):
    """The settings of the `logprobs` stage."""

    temperature: float
    needs_reference: bool  # False if neither the loss nor the advantages use the reference.


def settings(config: Config) -> Settings:
    """Take this stage's settings from the config."""
    return Settings(temperature=config.sampling.temperature, needs_reference=config.algorithm.needs_reference)


def run(
    context: StageContext,
    settings: Settings,
    *,
    rollouts: Artifact,
    reference: Artifact,
    policy: Artifact | None = None,
) -> Summary:
    """Write the log-probs and values that the method needs. The other columns stay empty."""
    batch = Rollouts.read(rollouts)

    def by_token(model: Reference) -> list[list[float]]:
        result = model.logprobs(episodes(batch), settings.temperature, context.runtime.learner.token_budget)
        return batch.on_all_tokens(values.tolist() for values in result.split(batch.trained_lengths))

    if settings.needs_reference:
        batch.reference_logprobs = by_token(context.policies.reference(reference))
    if policy is not None:
        learner = context.policies.learner(policy)
        batch.old_logprobs, batch.values = by_token(learner), by_token(learner.critic())
    batch.write(context.draft, "logprobs")
    return {"tokens": sum(batch.trained_lengths)}


LOGPROBS = Stage("logprobs", run, settings, needs=("policies",), may_round=lambda *_: True)
