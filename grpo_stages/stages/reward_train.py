"""Continue training the reward model, and measure it on held-out rollouts before and after."""

import math
import random
from collections.abc import Iterator
from typing import cast

from ...storage import Artifact, Row
from ...storage.disk_list import DiskList
from ..algorithms.ranking import Scored, auc, is_worse, pair_accuracy
from ..config import Config, Section, added
from ..core.log import log
from ..core.prompts import stored_prompt
from ..core.rollouts import Rollouts
from ..data.prompt_table import PromptTable
from ..engines.protocols import Example
from ..engines.reward_text import Ids
from .common.reward_samples import with_prompts
from .stage import Stage, StageContext, Summary, require_finite


class Settings(Section):
    """The settings of the `reward_train` stage."""

    loss: str
    learning_rate: float
    epochs: int
    batch_size: int
    max_tokens: int
    step_delimiter: str | None  # None for a model that scores whole rollouts.
    head_learning_rate: float | None = added(None)
    label_smoothing: float = added(0.0)
    schedule: str = added("constant")
    keep_better: bool = added(False)


def settings(config: Config) -> Settings:
    """Take this stage's settings from the config. A process reward model always has the pointwise loss."""
    model = config.reward_model
    assert model is not None
    keeps = config.labels is not None if model.keep_better is None else model.keep_better
    if config.has_process_model:
        return Settings.pick(
            model, loss="pointwise", step_delimiter=config.process.delimiter, keep_better=keeps
        )
    return Settings.pick(model, step_delimiter=None, keep_better=keeps)


def _heldout(examples: Artifact, table: PromptTable) -> Rollouts:
    """Read the labelled rollouts that the model is measured on, with their prompts."""
    columns = ["rollout_id", "group_id", "prompt_id", "completion", "label"]
    parts = []
    if "heldout" in examples.table_names:
        parts.append(with_prompts(Rollouts.read(examples, "heldout", columns), table))
    if "heldout_labels" in examples.table_names:
        parts.append(Rollouts.read(examples, "heldout_labels"))
    heldout = Rollouts.concat(parts)
    return heldout.where(label is not None for label in heldout.label)


def _quality(groups: list[Scored], when: str) -> Summary:
    accuracy, pairs = pair_accuracy(groups)
    pooled = [output for group in groups for output in group]
    return {f"accuracy_{when}": accuracy, f"auc_{when}": auc(pooled), "heldout_pairs": pairs}


def _batches(examples: DiskList[Example], settings: Settings, seed: int) -> Iterator[list[Example]]:
    """Yield each epoch's examples in a new order, reading them from disk a batch at a time."""
    generator, size = random.Random(seed), settings.batch_size
    for _ in range(settings.epochs):
        order = generator.sample(range(len(examples)), len(examples))
        for start in range(0, len(order), size):
            yield [examples[index] for index in order[start : start + size]]


def run(
    context: StageContext,
    settings: Settings,
    *,
    reward_model: Artifact,
    examples: Artifact,
    prompts: Artifact,
) -> Summary:
    """Train the reward model on the examples, and write its weights and its held-out metrics.

    If the examples can teach it nothing, it stays as it was. It also does with `keep_better`, if training
    made it worse. Only a model's first training then stores its weights.
    """
    heldout = _heldout(examples, context.pinned.prompts(prompts))
    model = context.reward_models.learned(reward_model, to_train=True)
    encoder, budget = model.encoder.on(context.pinned.today()), context.runtime.learner.token_budget
    scores: dict[str, list[float]] = {}
    groups: dict[str, list[Scored]] = {}

    def encode(prompt: Row, text: str) -> Ids:
        return encoder.encode(stored_prompt(prompt), text, settings.max_tokens)

    def measure(when: str) -> Summary:
        sequences = [encode(row, row["completion"]) for row in heldout.table.to_pylist()]
        heldout.score = scores[when] = model.score(sequences, budget)
        require_finite(scores[when], context.address, "reward_model")
        groups[when] = [
            cast(Scored, list(zip(each.score, each.label, strict=True))) for each in heldout.groups()
        ]
        return _quality(groups[when], when)

    pairwise, targets = settings.loss == "pairwise", set()
    summary = measure("before")
    with DiskList[Example](context.draft.path) as usable:
        for row in examples.stream("examples"):
            worse = encode(row, row["rejected_completion"]) if pairwise else None
            target = row["target"] + settings.label_smoothing * (0.5 - row["target"])
            example = Example(encode(row, row["completion"]), target, worse)
            if example.ids != example.rejected_ids:
                usable.append(example)
                targets.add(example.correct)
        # Rollouts that are all right, or all wrong, teach a pointwise model nothing about ranking.
        trained = bool(usable) if pairwise else len(targets) > 1
        batches = _batches(usable, settings, context.seed)
        count = settings.epochs * math.ceil(len(usable) / settings.batch_size)
        decay_steps = count if settings.schedule == "linear" else None
        head_factor = (settings.head_learning_rate or settings.learning_rate) / settings.learning_rate
        steps = (
            model.fit(batches, settings.learning_rate, budget, decay_steps, head_factor) if trained else []
        )
    require_finite((norm for _, norm in steps), context.address, "reward_model")
    losses = [{"step": step, "loss": loss, "grad_norm": norm} for step, (loss, norm) in enumerate(steps, 1)]
    summary |= measure("after")
    is_first = not reward_model.address.facts.trains_reward_model
    may_reject = trained and settings.keep_better and not is_first
    rejected = may_reject and is_worse(
        groups["before"], groups["after"], pooled=not pairwise, seed=context.seed
    )
    if rejected:
        log.info(
            "%s: the retrained model is worse on held-out labels, so the old one stays.", context.address
        )
    elif not trained and not context.address.step:  # In mid-round, having no new labels is no surprise.
        log.warning(
            "Round %d has no usable reward-model examples (no group has a better and a worse rollout), "
            "so the reward model stays as it was.",
            context.address.round,
        )
    if (trained and not rejected) or is_first:
        model.save(context.draft.path / "reward_model")
    summary |= {
        "trained": trained and not rejected,
        "rejected": rejected,
        "examples": len(usable),
        "replayed": examples.summary["replayed"],
        "dropped_identical": examples.summary["fresh"] + examples.summary["replayed"] - len(usable),
        "heldout_rollouts": len(heldout),
    }
    context.draft.write_table("metrics", [summary])
    context.draft.write_table("losses", losses)
    context.draft.write_columns("heldout_scores", heldout.rollout_id, heldout.label, *scores.values())
    return summary


REWARD_TRAIN = Stage(
    "reward_train", run, settings, ("reward_models",), version=2, can_be_recomputed=False, trims_memory=True
)
