"""Build the reward model's training mix from the policy's own samples and a replay of earlier rounds'."""

import random
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, cycle, islice, pairwise
from typing import Literal

from ...storage.artifact import Artifact, Row
from ...storage.disk_list import DiskList
from ..algorithms.replay import draw_evenly, replay_count
from ..config.root import Config, Section
from ..data.prompt_table import PromptTable
from ..rewards.verifier import Verifier
from .common.judging import VERIFIER_LOCATIONS, judge
from .common.sampling import GroupSettings, by_group, joined, sample_groups
from .stage import Stage, StageContext, Summary

MAX_HELDOUT_SHARE = 0.25


class Sampling(Section):
    """How the outputs are sampled that no step provides: the held-out ones, and those of round 0."""

    groups: GroupSettings
    verifier: Verifier
    initial_prompts: int
    heldout_prompts: int

    @classmethod
    def of(cls, config: Config) -> "Sampling":
        assert config.reward_model is not None
        own = config.reward_model.model_dump(include=set(cls.model_fields))
        return cls(groups=GroupSettings.of(config), verifier=Verifier.of(config), **own)


class Settings(Section):
    sampling: Sampling
    loss: str
    step_labels: Literal["hard", "soft"]
    replay_fraction: float
    replay_of: Literal["mix", "history"]


def settings(config: Config) -> Settings:
    assert config.reward_model is not None
    own = config.reward_model.model_dump(include=set(Settings.model_fields))
    return Settings(sampling=Sampling.of(config), step_labels=config.process.labels, **own)


def gather_samples(
    context: StageContext,
    settings: Sampling,
    policy: Artifact,
    table: PromptTable,
    rollouts: Sequence[Artifact],
    scores: Sequence[Artifact],
    more_columns: Sequence[str] = (),
) -> tuple[Iterator[list[Row]], list[Row]]:
    """The judged outputs to train on, read a step at a time, and those to measure on.

    What it samples, it also stores. Of a step's rollouts it reads the text, and any `more_columns`.
    """
    is_labelled = table.has_answers or settings.verifier.kind == "judge"

    def sample(start: int, stop: int, name: str, tag: str) -> list[Row]:
        chosen = table.shuffled(start, stop) if is_labelled else []
        rows = judge(
            context, sample_groups(context, policy, chosen, settings.groups, tag), table, settings.verifier
        )
        context.draft.write_table(name, rows)
        return rows

    # The same prompts are held out in every round, so no reward model of the run has trained on them.
    count = min(settings.heldout_prompts, int(MAX_HELDOUT_SHARE * len(table)))
    heldout = sample(0, count, "heldout", "heldout")
    columns = ["rollout_id", "group_id", "prompt_id", "completion", *more_columns]
    steps: Iterable[list[Row]] = (
        joined(sampled.rows("rollouts", columns), scored.rows("scores", ["rollout_id", "label", "correct"]))
        for sampled, scored in zip(rollouts, scores, strict=True)
    )
    if context.address.round == 0:
        steps = [sample(count, count + settings.initial_prompts, "rollouts", "g")]
    heldout_ids = {row["prompt_id"] for row in heldout}
    return ([row for row in step if row["prompt_id"] not in heldout_ids] for step in steps), heldout


def _example(row: Row, rejected: Row | None = None) -> Row:
    return {
        **{key: row[key] for key in ("prompt_id", "rollout_id", "completion")},
        "correct": True if rejected else row["correct"],
        "target": float(True if rejected else row["correct"]),
        "rejected_rollout_id": rejected["rollout_id"] if rejected else None,
        "rejected_completion": rejected["completion"] if rejected else None,
    }


def _group_examples(group: Sequence[Row], loss: str) -> list[Row]:
    """Each distinct output once, alone or in a (better, worse) pair, for which the rarer side is reused."""
    distinct = {(row["completion"], row["label"]): row for row in group if row["label"] is not None}.values()
    if loss == "pointwise" or not distinct:
        return [_example(row) for row in distinct]
    middle = (max(row["label"] for row in distinct) + min(row["label"] for row in distinct)) / 2
    better = [row for row in distinct if row["label"] > middle]
    worse = [row for row in distinct if row["label"] <= middle]
    return [
        _example(*pair) for pair in islice(zip(cycle(better), cycle(worse)), max(len(better), len(worse)))
    ]


def _sampled_examples(rollouts: Sequence[Row], table: PromptTable, loss: str) -> list[Row]:
    by_id = table.by_id(row["prompt_id"] for row in rollouts)
    examples = (example for group in by_group(rollouts).values() for example in _group_examples(group, loss))
    return [by_id[example["prompt_id"]] | example for example in examples]


def _given_examples(pairs: Iterable[Row], loss: str) -> Iterator[Row]:
    for pair in pairs:
        chosen, rejected = (
            pair | {"rollout_id": None, "completion": pair[side], "correct": side == "chosen"}
            for side in ("chosen", "rejected")
        )
        sides = [(chosen, None), (rejected, None)] if loss == "pointwise" else [(chosen, rejected)]
        yield from (pair | _example(*side) for side in sides)


def _step_examples(context: StageContext, labels: Artifact, table: PromptTable, kind: str) -> list[Row]:
    """An output up to the end of a step, with that step's label. The held-out ones are stored as such."""
    steps: list[Row] = [
        step
        | {"completion": step["prefix"], "correct": step["hard_label"], "label": float(step["hard_label"])}
        for step in labels.rows("labels")
        if step["hard_label"] is not None
    ]
    whole = {row["rollout_id"]: row for row in labels.rows("heldout")}
    context.draft.write_table(
        "heldout", [whole[step["rollout_id"]] | step for step in steps if step["heldout"]]
    )
    by_id = table.by_id(step["prompt_id"] for step in steps)
    return [
        by_id[step["prompt_id"]] | _example(step) | {"target": float(step[f"{kind}_label"])}
        for step in steps
        if not step["heldout"]
    ]


def _replayed(
    context: StageContext, settings: Settings, history: Sequence[Artifact], fresh: int
) -> Iterator[Row]:
    """A draw from the fresh examples of earlier rounds. They stand first in their tables."""
    sizes = [artifact.summary["fresh"] for artifact in history]
    wanted = replay_count(fresh, sum(sizes), settings.replay_fraction, settings.replay_of)
    starts = [0, *accumulate(sizes)]
    drawn = draw_evenly([range(*span) for span in pairwise(starts)], wanted, random.Random(context.seed))
    places = dict.fromkeys(drawn, 0)  # An example's number among all earlier ones -> its place in the stored.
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
    table, round = context.resident.prompts(prompts), context.address.round
    examples: Iterable[Row]
    if labels is not None:
        examples = _step_examples(context, labels, table, settings.step_labels)
    elif round == 0 and "pairs" in prompts.table_names:
        sampling = settings.sampling.model_copy(update={"initial_prompts": 0})
        heldout_ids = {
            row["prompt_id"] for row in gather_samples(context, sampling, policy, table, (), ())[1]
        }
        pairs = (pair for pair in prompts.stream("pairs") if pair["prompt_id"] not in heldout_ids)
        examples = _given_examples(pairs, settings.loss)
    else:
        steps, _ = gather_samples(context, settings.sampling, policy, table, rollouts, scores)
        examples = (example for step in steps for example in _sampled_examples(step, table, settings.loss))
    counts = {"fresh": 0, "replayed": 0}

    def mix() -> Iterator[Row]:
        for number, example in enumerate(examples):
            counts["fresh"] += 1
            yield example | {
                "example_id": f"round-{round:03d}:{number}",
                "source_round": round,
                "replayed": False,
            }
        for example in _replayed(context, settings, history, counts["fresh"]):
            counts["replayed"] += 1
            yield example

    context.draft.stream_table("examples", mix())
    return counts


REWARD_DATA = Stage(
    "reward_data", run, settings, version=2, locations={"sampling": VERIFIER_LOCATIONS}, calls_functions=True
)
