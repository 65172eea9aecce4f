"""Build the reward model's training mix from the policy's own samples and a replay of earlier rounds'."""

import random
from collections.abc import Iterator, Sequence
from itertools import cycle, islice
from typing import Literal

from grpo_flow.grpo_stages.algorithms.replay import draw_evenly, replay_count
from grpo_flow.grpo_stages.config import Config, Section
from grpo_flow.grpo_stages.rollouts import Groups, by_group, joined, judge, sample_groups
from grpo_flow.grpo_stages.stage import Stage, Summary, Work
from grpo_flow.storage.artifact import Artifact, Row

MAX_HELDOUT_SHARE = 0.25


class Settings(Section):
    groups: Groups
    loss: str
    initial_prompts: int
    heldout_prompts: int
    replay_fraction: float
    replay_of: Literal["mix", "history"]


def settings(config: Config) -> Settings:
    assert config.reward_model is not None
    return Settings(
        groups=Groups.of(config), **config.reward_model.model_dump(include=set(Settings.model_fields))
    )


def _examples(group: Sequence[Row], loss: str) -> Iterator[tuple[Row, Row | None]]:
    """Each distinct output once, alone or in a (right, wrong) pair, for which the rarer side is reused."""
    distinct = {(row["completion"], row["correct"]): row for row in group if row["correct"] is not None}
    if loss == "pointwise":
        return ((row, None) for row in distinct.values())
    right = [row for row in distinct.values() if row["correct"]]
    wrong = [row for row in distinct.values() if not row["correct"]]
    return islice(zip(cycle(right), cycle(wrong)), max(len(right), len(wrong)))


def _fresh_examples(rollouts: Sequence[Row], loss: str, round: int) -> list[Row]:
    examples = [example for group in by_group(rollouts).values() for example in _examples(group, loss)]
    return [
        row
        | {
            "example_id": f"round-{round:03d}:{number}",
            "source_round": round,
            "replayed": False,
            "rejected_rollout_id": rejected["rollout_id"] if rejected else None,
            "rejected_completion": rejected["completion"] if rejected else None,
        }
        for number, (row, rejected) in enumerate(examples)
    ]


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
    # The same prompts are held out in every round, so no reward model of the run has trained on them.
    count = min(settings.heldout_prompts, int(MAX_HELDOUT_SHARE * len(table)))
    heldout = judge(sample_groups(work, policy, table.shuffled(0, count), settings.groups, "heldout"), table)
    work.draft.write_table("heldout", heldout)

    if work.address.round == 0:  # There are no steps yet whose samples could be used.
        initial = table.shuffled(count, count + settings.initial_prompts)
        samples = judge(sample_groups(work, policy, initial, settings.groups), table)
        work.draft.write_table("rollouts", samples)
    else:
        steps = zip(rollouts, scores, strict=True)
        samples = [
            row
            for sampled, scored in steps
            for row in joined(sampled.rows("rollouts"), scored.rows("scores"))
        ]
    heldout_ids = {row["prompt_id"] for row in heldout}
    usable = [row for row in samples if row["prompt_id"] not in heldout_ids]
    fresh = _fresh_examples(usable, settings.loss, work.address.round)

    earlier = [[row for row in artifact.rows("examples") if not row["replayed"]] for artifact in history]
    wanted = replay_count(len(fresh), sum(map(len, earlier)), settings.replay_fraction, settings.replay_of)
    replayed = [row | {"replayed": True} for row in draw_evenly(earlier, wanted, random.Random(work.seed))]
    work.draft.write_table("examples", fresh + replayed)
    return {"fresh": len(fresh), "replayed": len(replayed)}


REWARD_DATA = Stage("reward_data", run, settings)
