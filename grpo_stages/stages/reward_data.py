"""Build the reward model's training mix from the policy's own samples and a replay of earlier rounds'."""

import random
from collections.abc import Iterator, Sequence
from itertools import cycle, islice
from typing import Literal

from grpo_flow.grpo_stages.algorithms.replay import draw_evenly, replay_count
from grpo_flow.grpo_stages.config import Config, Section
from grpo_flow.grpo_stages.data.prompt_table import PromptTable
from grpo_flow.grpo_stages.judging import VERIFIER_LOCATIONS, judge
from grpo_flow.grpo_stages.rewards.verifier import Verifier
from grpo_flow.grpo_stages.rollouts import Groups, by_group, joined, sample_groups
from grpo_flow.grpo_stages.stage import Stage, Summary, Work
from grpo_flow.storage.artifact import Artifact, Row

MAX_HELDOUT_SHARE = 0.25


class Settings(Section):
    groups: Groups
    verifier: Verifier
    loss: str
    initial_prompts: int
    heldout_prompts: int
    replay_fraction: float
    replay_of: Literal["mix", "history"]


def settings(config: Config) -> Settings:
    assert config.reward_model is not None
    own = config.reward_model.model_dump(include=set(Settings.model_fields))
    return Settings(groups=Groups.of(config), verifier=Verifier.of(config), **own)


def _example(row: Row, rejected: Row | None = None) -> Row:
    return {
        **{key: row[key] for key in ("prompt_id", "rollout_id", "completion")},
        "correct": True if rejected else row["correct"],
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


def _given_examples(pairs: Sequence[Row], loss: str) -> Iterator[Row]:
    for pair in pairs:
        chosen, rejected = (
            pair | {"rollout_id": None, "completion": pair[side], "correct": side == "chosen"}
            for side in ("chosen", "rejected")
        )
        sides = [(chosen, None), (rejected, None)] if loss == "pointwise" else [(chosen, rejected)]
        yield from (pair | _example(*side) for side in sides)


def run(
    work: Work,
    settings: Settings,
    *,
    policy: Artifact,
    prompts: Artifact,
    rollouts: Sequence[Artifact] = (),
    scores: Sequence[Artifact] = (),
    history: Sequence[Artifact] = (),
) -> Summary:
    table = work.resident.prompts(prompts)
    is_labelled = table.has_golds or settings.verifier.kind == "judge"

    def sample(start: int, stop: int, tag: str) -> list[Row]:
        chosen = table.shuffled(start, stop) if is_labelled else []
        return judge(
            work, sample_groups(work, policy, chosen, settings.groups, tag), table, settings.verifier
        )

    # The same prompts are held out in every round, so no reward model of the run has trained on them.
    count = min(settings.heldout_prompts, int(MAX_HELDOUT_SHARE * len(table)))
    heldout = sample(0, count, "heldout")
    work.draft.write_table("heldout", heldout)

    round = work.address.round
    if round > 0:
        steps = zip(rollouts, scores, strict=True)
        samples = [
            row
            for sampled, scored in steps
            for row in joined(sampled.rows("rollouts"), scored.rows("scores"))
        ]
        examples = _sampled_examples(samples, table, settings.loss)
    elif "pairs.parquet" in prompts.manifest.files:
        examples = list(_given_examples(prompts.rows("pairs"), settings.loss))
    else:  # There are no steps yet whose samples could be used.
        samples = sample(count, count + settings.initial_prompts, "g")
        work.draft.write_table("rollouts", samples)
        examples = _sampled_examples(samples, table, settings.loss)
    heldout_ids = {row["prompt_id"] for row in heldout}
    fresh = [
        example | {"example_id": f"round-{round:03d}:{number}", "source_round": round, "replayed": False}
        for number, example in enumerate(e for e in examples if e["prompt_id"] not in heldout_ids)
    ]

    earlier = [[row for row in artifact.rows("examples") if not row["replayed"]] for artifact in history]
    wanted = replay_count(len(fresh), sum(map(len, earlier)), settings.replay_fraction, settings.replay_of)
    replayed = [row | {"replayed": True} for row in draw_evenly(earlier, wanted, random.Random(work.seed))]
    work.draft.write_table("examples", fresh + replayed)
    return {"fresh": len(fresh), "replayed": len(replayed)}


REWARD_DATA = Stage("reward_data", run, settings, locations=VERIFIER_LOCATIONS, calls_functions=True)
