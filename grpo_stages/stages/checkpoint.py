"""Store the policy's weights and its optimizer's state, and those of any critic."""

from ...storage.artifact import Artifact
from .stage import NoSettings, Stage, StageContext, Summary


def run(context: StageContext, settings: NoSettings, *, policy: Artifact) -> Summary:
    learner = context.resident.held_learner(policy)  # The sampler may have failed, so it is left alone.
    learner.save_weights(context.draft.path / "policy")
    learner.save_optimizer(context.draft.path)
    if learner.has_critic:
        learner.critic().save_weights(context.draft.path / "critic")
        learner.critic().save_optimizer(context.draft.path / "critic")
    summary = {"policy": str(policy.address), "weights_digest": learner.weights_digest()}
    context.draft.write_table("checkpoint", [summary])
    return summary


CHECKPOINT = Stage("checkpoint", run)
