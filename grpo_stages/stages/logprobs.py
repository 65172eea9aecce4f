"""The reference policy's log-prob of every sampled token, at the temperature it was sampled with."""

from grpo_flow.grpo_stages.config import Config, Section
from grpo_flow.grpo_stages.rollouts import episodes
from grpo_flow.grpo_stages.stage import Stage, Summary, Work
from grpo_flow.storage.artifact import Artifact


class Settings(Section):
    temperature: float
    needs_reference: bool  # Not without a KL term.


def settings(config: Config) -> Settings:
    return Settings(temperature=config.sampling.temperature, needs_reference=config.algorithm.kl_coef > 0)


def run(work: Work, settings: Settings, *, rollouts: Artifact, reference: Artifact) -> Summary:
    rows = rollouts.rows("rollouts")
    if not settings.needs_reference:
        work.draft.write_table("logprobs", [row | {"reference_logprobs": None} for row in rows])
        return {"tokens": 0}
    model = work.resident.reference(reference)
    logprobs = model.logprobs(episodes(rows), settings.temperature, work.runtime.learner.token_budget)
    for row, values in zip(rows, logprobs.split([len(row["completion_ids"]) for row in rows]), strict=True):
        row["reference_logprobs"] = values.tolist()
    work.draft.write_table("logprobs", rows)
    return {"tokens": len(logprobs)}


LOGPROBS = Stage("logprobs", run, settings)
