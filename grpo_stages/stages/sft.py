"""The optional warm start: supervised fine-tuning on the training prompts' solutions."""

from grpo_flow.grpo_stages.algorithms.schedule import learning_rate
from grpo_flow.grpo_stages.config import Optimizer, Sft
from grpo_flow.grpo_stages.data.order import batch_rows
from grpo_flow.grpo_stages.rollouts import episodes, given_groups
from grpo_flow.grpo_stages.stage import Stage, Summary, Work, require_finite
from grpo_flow.storage.artifact import Artifact


def run(work: Work, settings: Sft, *, policy: Artifact, prompts: Artifact) -> Summary:
    from grpo_flow.grpo_stages.algorithms.losses import SftLoss, per_output_mean_weights

    table = work.resident.prompts(prompts)
    warmup = settings.steps // 10
    optimizer = Optimizer(
        learning_rate=settings.learning_rate,
        warmup_steps=warmup,
        schedule="cosine",
        decay_steps=settings.steps - warmup,
    )
    learner = work.resident.learner(policy, to_train=True)
    metrics = []
    for step in range(settings.steps):
        rows = table.take(batch_rows(len(table), settings.batch_size, step, work.seed))
        batch = episodes(given_groups(work, rows, [[row["solution"] or row["answer"] or ""] for row in rows]))
        loss = SftLoss(per_output_mean_weights([len(episode.completion_ids) for episode in batch]))
        logprobs = learner.backward(batch, loss, 1.0, work.runtime.learner.token_budget)
        rate = learning_rate(optimizer, step)
        grad_norm = learner.step(optimizer, rate)
        require_finite([grad_norm], work.address, "sft")
        metrics.append(
            {"step": step + 1, "loss": loss(logprobs).item(), "grad_norm": grad_norm, "learning_rate": rate}
        )
    learner.reset_optimizer()  # GRPO starts with moments of its own.
    learner.save_weights(work.draft.path / "policy")
    work.draft.write_table("metrics", metrics)
    return {"loss": metrics[-1]["loss"], "weights_digest": learner.weights_digest()}


SFT = Stage("sft", run, lambda config: config.sft or Sft())
