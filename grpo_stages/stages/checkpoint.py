"""Store the policy's weights and its optimizer's state, and those of any critic."""

from ...storage import Address, Artifact
from ..config import Runtime
from .stage import NoSettings, Stage, StageContext, Summary


def run(context: StageContext, settings: NoSettings, *, policy: Artifact) -> Summary:
    """Write the weights and the optimizer's state to disk, and record the weights' digest."""
    # It asks for no room, as the sampler may have failed.
    learner = context.with_models(lambda: context.policies.learner(policy, needs_room=False))
    learner.save_weights(context.draft.path / "policy")
    learner.save_optimizer(context.draft.path)
    if learner.has_critic:
        learner.critic().save_weights(context.draft.path / "critic")
        learner.critic().save_optimizer(context.draft.path / "critic")
    summary = {"policy": str(policy.address), "weights_digest": learner.weights_digest()}
    context.draft.write_table("checkpoint", [summary])
    return summary


def _runs_in_background(address: Address, runtime: Runtime) -> bool:
    """Say whether the next step may be sampled meanwhile. At a round's end, it links to the files."""
    return address.step is not None and not runtime.uses_ray and not runtime.learner.offload


CHECKPOINT = Stage(
    "checkpoint",
    run,
    needs=("policies",),
    can_be_recomputed=False,
    trims_memory=True,
    runs_in_background=_runs_in_background,
)
