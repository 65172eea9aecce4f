"""Each sampled token's log-prob under the reference and, for PPO, under the old policy, with its value."""

from ...storage.artifact import Artifact, Row
from ..config.root import Config, Section
from ..engines.protocols import Reference
from .common.sampling import episodes
from .stage import Stage, StageContext, Summary


class Settings(Section):
    temperature: float
    needs_reference: bool  # Not without a KL term.


def settings(config: Config) -> Settings:
    return Settings(temperature=config.sampling.temperature, needs_reference=config.algorithm.needs_reference)


def run(
    context: StageContext,
    settings: Settings,
    *,
    rollouts: Artifact,
    reference: Artifact,
    policy: Artifact | None = None,
) -> Summary:
    blank: Row = dict.fromkeys(("reference_logprobs", "old_logprobs", "values"))
    rows = [row | blank for row in rollouts.rows("rollouts")]
    lengths = [len(row["completion_ids"]) for row in rows]

    def fill(column: str, model: Reference) -> None:
        result = model.logprobs(episodes(rows), settings.temperature, context.runtime.learner.token_budget)
        for row, values in zip(rows, result.split(lengths), strict=True):
            row[column] = values.tolist()

    if settings.needs_reference:
        fill("reference_logprobs", context.resident.reference(reference))
    if policy is not None:
        learner = context.resident.learner(policy)
        fill("old_logprobs", learner)
        fill("values", learner.critic())
    context.draft.write_table("logprobs", rows)
    return {"tokens": sum(lengths)}


LOGPROBS = Stage("logprobs", run, settings)
