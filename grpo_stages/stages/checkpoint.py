"""Store the policy's weights and its optimizer's state, and those of any critic."""

from ...storage import Artifact
from .stage import NoSettings, Stage, StageContext, Summary


def run(context: StageContext, settings: NoSettings, *, policy: Artifact) -> Summary:
    """Write the weights and the optimizer's state to disk, and record the weights' digest."""
    learner = context.policies.learner(policy, needs_room=False)  # The sampler may have failed.
    learner.save_weights(context.draft.path / "policy")
    learner.save_optimizer(context.draft.path)
    if learner.has_critic:
        learner.critic().save_weights(context.draft.path / "critic")
        learner.critic().save_optimizer(context.draft.path / "critic")
    summary = {"policy": str(policy.address), "weights_digest": learner.weights_digest()}
    context.draft.write_table("checkpoint", [summary])
    return summary


CHECKPOINT = Stage("checkpoint", run, needs=("policies",), can_be_recomputed=False, trims_memory=True)
