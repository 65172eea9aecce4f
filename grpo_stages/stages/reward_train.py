"""Continue training the reward model, and measure it on held-out samples before and after."""

import logging
import random
from collections.abc import Sequence

from grpo_flow.grpo_stages.algorithms.ranking import auc, pair_accuracy
from grpo_flow.grpo_stages.config import Config, Section
from grpo_flow.grpo_stages.data.rendering import stored_prompt
from grpo_flow.grpo_stages.rollouts import by_group
from grpo_flow.grpo_stages.stage import Stage, Summary, Work, require_finite
from grpo_flow.storage.artifact import Artifact, Row

log = logging.getLogger("grpo_flow")


class Settings(Section):
    loss: str
    learning_rate: float
    epochs: int
    batch_size: int
    max_tokens: int
    step_delimiter: str | None  # None for a model of whole outputs.


def settings(config: Config) -> Settings:
    assert config.reward_model is not None
    own = config.reward_model.model_dump(include=set(Settings.model_fields))
    if config.has_process_model:
        return Settings(**own | {"loss": "pointwise"}, step_delimiter=config.process.delimiter)
    return Settings(**own, step_delimiter=None)


def _quality(heldout: Sequence[Row], when: str) -> Summary:
    groups = [[(row[f"score_{when}"], row["label"]) for row in group] for group in by_group(heldout).values()]
    accuracy, pairs = pair_accuracy(groups)
    pooled = [output for group in groups for output in group]
    return {f"accuracy_{when}": accuracy, f"auc_{when}": auc(pooled), "heldout_pairs": pairs}


def run(
    work: Work, settings: Settings, *, reward_model: Artifact, examples: Artifact, prompts: Artifact
) -> Summary:
    from grpo_flow.grpo_stages.engines.reward_model import Example

    rows = examples.rows("examples")
    heldout = [row for row in examples.rows("heldout") if row["label"] is not None]
    by_id = work.resident.prompts(prompts).by_id(row["prompt_id"] for row in heldout)
    heldout = [by_id[row["prompt_id"]] | row for row in heldout]
    model, budget = work.resident.reward_model(reward_model, to_train=True), work.runtime.learner.token_budget

    def encode(row: Row, column: str = "completion") -> tuple[int, ...]:
        return model.encoder.encode(stored_prompt(row), row[column], settings.max_tokens)

    def measure(when: str) -> Summary:
        for row, score in zip(heldout, model.score([encode(row) for row in heldout], budget), strict=True):
            row[f"score_{when}"] = score
        require_finite((row[f"score_{when}"] for row in heldout), work.address, "reward_model")
        return _quality(heldout, when)

    pairwise = settings.loss == "pairwise"
    encoded = [
        Example(encode(row), row["target"], encode(row, "rejected_completion") if pairwise else None)
        for row in rows
    ]
    usable = [example for example in encoded if example.ids != example.rejected_ids]
    # Outputs that are all right, or all wrong, teach a pointwise model nothing about ranking.
    trained = bool(usable) if pairwise else len({example.correct for example in usable}) > 1

    summary = measure("before")
    losses: list[Row] = []
    if trained:
        generator, size = random.Random(work.seed), settings.batch_size
        epochs = [generator.sample(usable, len(usable)) for _ in range(settings.epochs)]
        batches = [epoch[start : start + size] for epoch in epochs for start in range(0, len(epoch), size)]
        steps = model.fit(batches, settings.learning_rate, budget)
        require_finite((norm for _, norm in steps), work.address, "reward_model")
        losses = [
            {"step": step, "loss": loss, "grad_norm": norm} for step, (loss, norm) in enumerate(steps, 1)
        ]
    else:
        log.warning(
            "Round %d has no usable reward-model examples (none sets a better output against a worse one), "
            "so the reward model stays as it was.",
            work.address.round,
        )
    if trained or work.address.round == 0:
        model.save(work.draft.path / "reward_model")
    summary |= measure("after") | {
        "trained": trained,
        "examples": len(usable),
        "replayed": sum(row["replayed"] for row in rows),
        "dropped_identical": len(encoded) - len(usable),
        "heldout_rollouts": len(heldout),
    }
    work.draft.write_table("metrics", [summary])
    work.draft.write_table("losses", losses)
    work.draft.write_table("heldout_scores", heldout)
    return summary


REWARD_TRAIN = Stage("reward_train", run, settings)
