"""The optional warm start: supervised fine-tuning on the training prompts' solutions."""

from ...storage import Artifact
from ..algorithms.schedule import learning_rate
from ..config import Optimizer, Sft
from ..engines.options import AdamWOptions
from .common.sampling import episodes, given_groups, solution_of
from .stage import Stage, StageContext, Summary, require_finite


def run(context: StageContext, settings: Sft, *, policy: Artifact, prompts: Artifact) -> Summary:
    """Fine-tune the policy, and write its weights. A prompt without a solution uses its reference answer."""
    from ..algorithms.losses import SftLoss, per_output_mean_weights

    table = context.pinned.prompts(prompts)
    warmup = settings.steps // 10
    optimizer = Optimizer.pick(
        settings, warmup_steps=warmup, schedule="cosine", decay_steps=settings.steps - warmup
    )
    learner = context.policies.learner(policy, to_train=True)
    metrics = []
    for step in range(settings.steps):
        rows = table.batch(settings.batch_size, step * settings.batch_size, context.seed)
        batch = episodes(given_groups(context, rows, [[solution_of(row) or ""] for row in rows]))
        loss = SftLoss(per_output_mean_weights([episode.length for episode in batch]))
        logprobs = learner.backward(batch, loss, 1.0, context.runtime.learner.token_budget)
        rate = learning_rate(optimizer, step)
        grad_norm = learner.step(optimizer.to(AdamWOptions), rate)
        require_finite([grad_norm], context.address, "sft")
        metrics.append(
            {"step": step + 1, "loss": loss(logprobs).item(), "grad_norm": grad_norm, "learning_rate": rate}
        )
    learner.reset_optimizer()  # GRPO starts with moments of its own.
    learner.save_weights(context.draft.path / "policy")
    context.draft.write_table("metrics", metrics)
    return {"loss": metrics[-1]["loss"], "weights_digest": learner.weights_digest()}


SFT = Stage("sft", run, lambda config: config.sft or Sft(), needs=("policies",), can_be_recomputed=False)
