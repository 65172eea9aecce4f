"""Compute each token's log-prob under the reference. For PPO, add its old log-prob and its value."""

from ...storage import Address, Artifact
from ..algorithms.selection import Selection
from ..config import Config, Section, added
from ..core.rollouts import Rollouts
from ..engines.protocols import Reference
from .common.sampling import DecodingSettings, episodes
from .stage import Stage, StageContext, Summary


class Settings(Section):
    """The settings of the `logprobs` stage."""

    temperature: float
    needs_reference: bool  # False if neither the loss nor the advantages use the reference.
    selection: Selection | None = added(None)
    can_reuse_sampler: bool = added(False)  # The sampler's log-probs are those of the policy in training.


def settings(config: Config) -> Settings:
    """Take this stage's settings from the config."""
    is_whole = DecodingSettings.pick(config.sampling).truncation is None
    return Settings(
        temperature=config.sampling.temperature,
        needs_reference=config.algorithm.needs_reference,
        selection=Selection.of(config),
        can_reuse_sampler=is_whole and config.algorithm.recipe.is_on_policy,
    )


def _is_policy(reference: Artifact, rollouts: Artifact, address: Address) -> bool:
    """Say whether the reference is the policy that sampled this step, and that the step will update."""
    link = reference.manifest.inputs["policy"] if reference.address.facts.points_to_policy else reference.link
    return address.step == 1 and link.id == rollouts.manifest.inputs["policy"].id


def run(
    context: StageContext,
    settings: Settings,
    *,
    rollouts: Artifact,
    reference: Artifact,
    policy: Artifact | None = None,
    scores: Artifact | None = None,
) -> Summary:
    """Write the log-probs and values that the method needs. The other columns stay empty.

    With `scores`, the rollouts that the update will leave out get none.
    """
    whole = batch = Rollouts.read(rollouts)
    if settings.selection and scores:
        groups = whole.join(scores, "scores", ["reward"]).groups()
        batch = Rollouts.concat([group.take(settings.selection.places(group.reward)) for group in groups])

    def by_token(model: Reference) -> list[list[float]]:
        result = model.logprobs(episodes(batch), settings.temperature, context.runtime.learner.token_budget)
        return batch.on_all_tokens(values.tolist() for values in result.split(batch.trained_lengths))

    summary: Summary = {"tokens": sum(batch.trained_lengths)}
    if policy is not None:
        learner = context.policies.learner(policy)
        batch.old_logprobs, batch.values = by_token(learner), by_token(learner.critic())
    if settings.needs_reference and batch:
        if settings.can_reuse_sampler and _is_policy(reference, rollouts, context.address):
            batch.reference_logprobs = batch.old_logprobs if policy else batch.sampler_logprobs
            summary["reference_is_policy"] = True
        else:
            batch.reference_logprobs = by_token(context.policies.reference(reference))
    computed = set(batch.rollout_id)
    left_out = whole.where(name not in computed for name in whole.rollout_id)
    Rollouts.concat([batch, left_out]).by_id(whole.rollout_id).write(context.draft, "logprobs")
    return summary


LOGPROBS = Stage("logprobs", run, settings, needs=("policies",), may_round=lambda *_: True)
