"""Greedy accuracy on the held-out prompts, by the verifier."""

import logging

from grpo_flow.grpo_stages.config import Config, Section
from grpo_flow.grpo_stages.judging import VERIFIER_LOCATIONS, judge
from grpo_flow.grpo_stages.rewards.verifier import Verifier
from grpo_flow.grpo_stages.rollouts import Groups, length_summary, mean, sample_groups
from grpo_flow.grpo_stages.stage import Stage, Summary, Work
from grpo_flow.storage.artifact import Artifact

log = logging.getLogger("grpo_flow")


class Settings(Section):
    max_prompts: int
    max_new_tokens: int
    verifier: Verifier


def settings(config: Config) -> Settings:
    return Settings(
        max_prompts=config.evaluation.max_prompts,
        max_new_tokens=config.sampling.max_new_tokens,
        verifier=Verifier.of(config),
    )


def run(work: Work, settings: Settings, *, policy: Artifact, prompts: Artifact) -> Summary:
    table = work.resident.prompts(prompts, "test")
    greedy = Groups(group_size=1, max_new_tokens=settings.max_new_tokens, temperature=0)
    rollouts = judge(
        work,
        sample_groups(work, policy, table.shuffled(0, settings.max_prompts), greedy),
        table,
        settings.verifier,
    )
    if any(not 0 <= (row["label"] or 0) <= 1 for row in rollouts):
        log.warning("The judge grades outside 0 to 1. Accuracy counts every grade from 0.5 up as correct.")
    summary = {
        "accuracy": mean(row["correct"] for row in rollouts),
        "prompts": len(rollouts),
        **length_summary(rollouts),
    }
    work.draft.write_table("rollouts", rollouts)
    work.draft.write_table("metrics", [summary])
    return summary


EVALUATE = Stage("evaluate", run, settings, locations=VERIFIER_LOCATIONS, calls_functions=True)
