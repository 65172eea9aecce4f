"""Store the policy's weights and its optimizer's state, and those of any critic."""

from grpo_flow.grpo_stages.stage import NoSettings, Stage, Summary, Work
from grpo_flow.storage.artifact import Artifact


def run(work: Work, settings: NoSettings, *, policy: Artifact) -> Summary:
    learner = work.resident.held_learner(policy)  # The sampler may have failed, so it is left alone.
    learner.save_weights(work.draft.path / "policy")
    learner.save_optimizer(work.draft.path)
    if learner.has_critic:
        learner.critic().save_weights(work.draft.path / "critic")
        learner.critic().save_optimizer(work.draft.path / "critic")
    summary = {"policy": str(policy.address), "weights_digest": learner.weights_digest()}
    work.draft.write_table("checkpoint", [summary])
    return summary


CHECKPOINT = Stage("checkpoint", run)
