"""Turn rewards into group-relative advantages, one per completion token."""

from grpo_flow.grpo_stages.algorithms.advantages import outcome_advantages
from grpo_flow.grpo_stages.config import Section
from grpo_flow.grpo_stages.rollouts import by_group, joined, mean
from grpo_flow.grpo_stages.stage import Stage, Summary, Work
from grpo_flow.storage.artifact import Artifact, Row


class Settings(Section):
    algorithm: str


def run(work: Work, settings: Settings, *, rollouts: Artifact, scores: Artifact) -> Summary:
    rows = joined(rollouts.rows("rollouts"), scores.rows("scores"))
    groups: list[Row] = []
    for group_id, members in by_group(rows).items():
        advantages = outcome_advantages([row["reward"] for row in members])
        for row, advantage in zip(members, advantages, strict=True):
            row["advantages"] = [advantage] * len(row["completion_ids"])
        accuracy = mean(row["correct"] for row in members)
        groups.append(
            {
                "group_id": group_id,
                "scored": sum(row["reward"] is not None for row in members),
                "accuracy": accuracy,
                "has_signal": any(advantages),
                # Where the verifier sees no difference, dividing by std blows other rewards' noise up.
                "unverified_signal": any(advantages) and accuracy in (0, 1),
            }
        )
    work.draft.write_table("advantages", rows)
    work.draft.write_table("groups", groups)
    return {
        "no_signal": mean(not group["has_signal"] for group in groups),
        "unverified_signal": mean(group["unverified_signal"] for group in groups),
    }


ADVANTAGE = Stage("advantage", run, lambda config: Settings(algorithm=config.algorithm.name))
