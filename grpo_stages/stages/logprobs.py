"""Each sampled token's log-prob under the reference and, for PPO, under the old policy, with its value."""

from grpo_flow.grpo_stages.config import Config, Section
from grpo_flow.grpo_stages.engines.protocols import Reference
from grpo_flow.grpo_stages.rollouts import episodes
from grpo_flow.grpo_stages.stage import Stage, Summary, Work
from grpo_flow.storage.artifact import Artifact, Row


class Settings(Section):
    temperature: float
    needs_reference: bool  # Not without a KL term.


def settings(config: Config) -> Settings:
    return Settings(temperature=config.sampling.temperature, needs_reference=config.algorithm.needs_reference)


def run(
    work: Work, settings: Settings, *, rollouts: Artifact, reference: Artifact, policy: Artifact | None = None
) -> Summary:
    blank: Row = dict.fromkeys(("reference_logprobs", "old_logprobs", "values"))
    rows = [row | blank for row in rollouts.rows("rollouts")]
    lengths = [len(row["completion_ids"]) for row in rows]

    def fill(column: str, model: Reference) -> None:
        result = model.logprobs(episodes(rows), settings.temperature, work.runtime.learner.token_budget)
        for row, values in zip(rows, result.split(lengths), strict=True):
            row[column] = values.tolist()

    if settings.needs_reference:
        fill("reference_logprobs", work.resident.reference(reference))
    if policy is not None:
        learner = work.resident.learner(policy)
        fill("old_logprobs", learner)
        fill("values", learner.critic())
    work.draft.write_table("logprobs", rows)
    return {"tokens": sum(lengths)}


LOGPROBS = Stage("logprobs", run, settings)
