"""Give each output the verifier's verdict and a reward: the weighted sum of the reward sources."""

import math

from grpo_flow.grpo_stages.config import Config, LearnedReward, Reward, Section
from grpo_flow.grpo_stages.data.rendering import stored_prompt
from grpo_flow.grpo_stages.rollouts import judge, mean
from grpo_flow.grpo_stages.stage import Stage, Summary, Work
from grpo_flow.storage.artifact import Artifact


class Settings(Section):
    rewards: tuple[Reward, ...]


def settings(config: Config) -> Settings:
    return Settings(rewards=config.rewards)


def run(
    work: Work,
    settings: Settings,
    *,
    rollouts: Artifact,
    prompts: Artifact,
    reward_model: Artifact | None = None,
) -> Summary:
    table = work.resident.prompts(prompts)
    rows = judge(rollouts.rows("rollouts"), table)
    for reward in settings.rewards:
        if isinstance(reward, LearnedReward):
            assert reward_model is not None
            model, by_id = (
                work.resident.reward_model(reward_model),
                table.by_id(row["prompt_id"] for row in rows),
            )
            limit = reward_model.manifest.settings["max_tokens"]  # The one it was trained with.
            ids = [
                model.encode(stored_prompt(by_id[row["prompt_id"]]), row["completion"], limit) for row in rows
            ]
            values = model.score(ids, work.runtime.learner.token_budget)
            if reward.sigmoid:
                values = [(1 + math.tanh(value / 2)) / 2 for value in values]
        else:
            values = [float(row["correct"]) for row in rows]
        for row, value in zip(rows, values, strict=True):
            row[reward.kind] = value if math.isfinite(value) else None
    for row in rows:
        terms = [
            reward.weight * row[reward.kind] for reward in settings.rewards if row[reward.kind] is not None
        ]
        row["reward"] = sum(terms) if terms else None
    work.draft.write_table("scores", rows, [reward.kind for reward in settings.rewards])
    return {"reward": mean(row["reward"] for row in rows), "accuracy": mean(row["correct"] for row in rows)}


SCORE = Stage("score", run, settings)
