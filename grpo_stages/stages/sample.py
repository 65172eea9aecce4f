"""Sample a group of outputs for each of the step's prompts, from the current policy."""

from grpo_flow.grpo_stages.config import Config, Section
from grpo_flow.grpo_stages.data.order import batch_rows
from grpo_flow.grpo_stages.rollouts import Groups, length_summary, mean, sample_groups
from grpo_flow.grpo_stages.stage import Stage, Summary, Work
from grpo_flow.storage.artifact import Artifact


class Settings(Section):
    groups: Groups
    prompts_per_step: int
    steps_per_round: int
    order_seed: int


def settings(config: Config) -> Settings:
    return Settings(
        groups=Groups.of(config),
        prompts_per_step=config.prompts_per_step,
        steps_per_round=config.steps_per_round,
        order_seed=config.seed,
    )


def run(work: Work, settings: Settings, *, policy: Artifact, prompts: Artifact) -> Summary:
    table = work.resident.prompts(prompts)
    steps_before = work.address.steps_before(settings.steps_per_round)
    batch = table.take(batch_rows(len(table), settings.prompts_per_step, steps_before, settings.order_seed))
    rollouts = sample_groups(work, policy, batch, settings.groups)
    work.draft.write_table("rollouts", rollouts)
    # The tokens are drawn from the policy, so the mean of their -log π estimates its entropy.
    entropy = mean(-value for row in rollouts for value in row["sampler_logprobs"])
    return {"engine": work.resident.engine, "entropy": entropy, **length_summary(rollouts)}


SAMPLE = Stage("sample", run, settings)
