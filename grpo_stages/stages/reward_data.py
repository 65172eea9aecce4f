"""Build the reward model's training mix from the policy's rollouts and a replay of earlier examples."""

import random
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, cycle, islice, pairwise
from typing import Literal, NamedTuple

from ...storage import Artifact, Row
from ...storage.disk_list import DiskList
from ..algorithms.replay import draw_evenly, replay_count
from ..config import Config, Section
from ..core.rollouts import Rollouts
from ..data.prompt_table import PromptTable
from .common.reward_samples import SAMPLE_LOCATIONS, SampleSettings, gather_samples
from .stage import Stage, StageContext, Summary


class Settings(Section):
    """The settings of the `reward_data` stage."""

    sampling: SampleSettings
    loss: str
    step_labels: Literal["hard", "soft"]
    replay_fraction: float
    replay_of: Literal["mix", "history"]


def settings(config: Config) -> Settings:
    """Take this stage's settings from a config that has a reward model."""
    return Settings.pick(
        config.reward_model, sampling=SampleSettings.of(config), step_labels=config.process.labels
    )


class _Reply(NamedTuple):
    rollout_id: str | None  # None for a reply that came in a given pair.
    text: str
    correct: bool | None


def _example(reply: _Reply, rejected: _Reply | None = None) -> Row:
    return {
        "rollout_id": reply.rollout_id,
        "completion": reply.text,
        "correct": True if rejected else reply.correct,
        "target": float(bool(rejected or reply.correct)),
        "rejected_rollout_id": rejected.rollout_id if rejected else None,
        "rejected_completion": rejected.text if rejected else None,
    }


def _group_examples(group: Rollouts, loss: str) -> list[Row]:
    """Make examples of a group's distinct labelled rollouts, one by one or in (better, worse) pairs.

    Each rollout is used once, except that pairs reuse the rollouts of the smaller side.
    """
    replies = zip(map(_Reply, group.rollout_id, group.completion, group.correct), group.label, strict=True)
    distinct = {(reply.text, label): reply for reply, label in replies if label is not None}
    if loss == "pointwise" or not distinct:
        return [_example(reply) for reply in distinct.values()]
    middle = (max(label for _, label in distinct) + min(label for _, label in distinct)) / 2
    better = [reply for (_, label), reply in distinct.items() if label > middle]
    worse = [reply for (_, label), reply in distinct.items() if label <= middle]
    return [
        _example(*pair) for pair in islice(zip(cycle(better), cycle(worse)), max(len(better), len(worse)))
    ]


def _sampled_examples(batch: Rollouts, table: PromptTable, loss: str) -> list[Row]:
    rows = table.by_id(batch.prompt_id)
    return [
        rows[group.prompt_id[0]] | each for group in batch.groups() for each in _group_examples(group, loss)
    ]


def _given_examples(pairs: Iterable[Row], loss: str) -> Iterator[Row]:
    for pair in pairs:
        chosen, rejected = _Reply(None, pair["chosen"], True), _Reply(None, pair["rejected"], False)
        sides = [(chosen, None), (rejected, None)] if loss == "pointwise" else [(chosen, rejected)]
        yield from (pair | _example(*side) for side in sides)


def _step_examples(context: StageContext, labels: Artifact, table: PromptTable, kind: str) -> list[Row]:
    """Make an example of each rollout up to the end of a labelled step. Held-out ones are stored apart."""
    steps = [step for step in labels.rows("labels") if step["hard_label"] is not None]
    held = [step for step in steps if step["heldout"]]
    heldout = Rollouts.read(labels, "heldout").by_id([step["rollout_id"] for step in held])
    heldout.completion = [step["prefix"] for step in held]
    heldout.correct = [step["hard_label"] for step in held]
    heldout.label = [float(step["hard_label"]) for step in held]
    heldout.write(context.draft, "heldout")
    rows = table.by_id(step["prompt_id"] for step in steps)
    return [
        rows[step["prompt_id"]]
        | _example(_Reply(step["rollout_id"], step["prefix"], step["hard_label"]))
        | {"target": float(step[f"{kind}_label"])}
        for step in steps
        if not step["heldout"]
    ]


def _replayed(
    context: StageContext, settings: Settings, history: Sequence[Artifact], fresh: int
) -> Iterator[Row]:
    """Yield a random draw from the fresh examples of earlier rounds, which come first in their tables."""
    sizes = [artifact.summary["fresh"] for artifact in history]
    wanted = replay_count(fresh, sum(sizes), settings.replay_fraction, settings.replay_of)
    starts = [0, *accumulate(sizes)]
    drawn = draw_evenly([range(*span) for span in pairwise(starts)], wanted, random.Random(context.seed))
    places = dict.fromkeys(drawn, 0)  # An example's number among all earlier ones -> its index in `stored`.
    with DiskList[Row](context.draft.path) as stored:
        for artifact, span in zip(history if drawn else (), pairwise(starts), strict=False):
            for number, row in zip(range(*span), artifact.stream("examples"), strict=False):
                if number in places:
                    places[number] = stored.append(row)
        yield from (stored[place] | {"replayed": True} for place in places.values())


def run(
    context: StageContext,
    settings: Settings,
    *,
    policy: Artifact,
    prompts: Artifact,
    rollouts: Sequence[Artifact] = (),
    scores: Sequence[Artifact] = (),
    history: Sequence[Artifact] = (),
    labels: Artifact | None = None,
) -> Summary:
    """Write the round's fresh examples, then the replayed ones, and the held-out rollouts.

    The fresh examples come from the step `labels` if there are any. Otherwise they come from the user's
    preference pairs, which only round 0 uses, or else from rollouts. `history` holds this stage's earlier
    artifacts.
    """
    table, round = context.pinned.prompts(prompts), context.address.round
    examples: Iterable[Row]
    if labels is not None:
        examples = _step_examples(context, labels, table, settings.step_labels)
    elif round == 0 and "pairs" in prompts.table_names:
        sampling = settings.sampling.model_copy(update={"initial_prompts": 0})
        heldout_ids = set(gather_samples(context, sampling, policy, table, (), ())[1].prompt_id)
        pairs = (pair for pair in prompts.stream("pairs") if pair["prompt_id"] not in heldout_ids)
        examples = _given_examples(pairs, settings.loss)
    else:
        steps, _ = gather_samples(context, settings.sampling, policy, table, rollouts, scores)
        examples = (example for step in steps for example in _sampled_examples(step, table, settings.loss))
    counts = {"fresh": 0, "replayed": 0}

    def mix() -> Iterator[Row]:
        for number, example in enumerate(examples):
            counts["fresh"] += 1
            example_id = f"round-{round:03d}:{number}"
            yield example | {"example_id": example_id, "source_round": round, "replayed": False}
        for example in _replayed(context, settings, history, counts["fresh"]):
            counts["replayed"] += 1
            yield example

    context.draft.stream_table("examples", mix())
    return counts


REWARD_DATA = Stage(
    "reward_data", run, settings, ("sampler", "scorer"), version=2, locations=SAMPLE_LOCATIONS
)
