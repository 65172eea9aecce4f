"""What a run has cost so far: questions to its judges, and tokens."""

from collections.abc import Sequence

from pydantic import BaseModel

from .artifact import Artifact
from .catalog import ROLLOUT_TABLES
from .run_folder import RunFolder
from .verdicts import count_calls, stored_verdicts


class Usage(BaseModel):
    """A run's cost. A fork's includes the stages that it shares with its parent."""

    judge_calls: int = 0  # The rollouts that a judge has answered about.
    judge_input_tokens: int = 0  # As a language-model judge's endpoint reported them.
    judge_output_tokens: int = 0
    sampled_tokens: int = 0  # In training, in evaluation and for the reward model.
    trained_tokens: int = 0  # The completion tokens of the rollouts that the policy's updates kept.


def _from_tables(folder: RunFolder, artifact: Artifact) -> Usage:
    """Count what a stage cost, for one that is too old to have recorded it."""
    settings, usage = artifact.manifest.settings, Usage()
    sampled = [name for name in ROLLOUT_TABLES if name in artifact.table_names]
    for name in sampled:
        rows = artifact.rows(name, ["sampler_logprobs"])
        usage.sampled_tokens += sum(len(row["sampler_logprobs"] or ()) for row in rows)
    if settings.get("sampling", settings).get("verifier", {}).get("kind") == "judge":
        files = artifact.manifest.files
        usage.judge_calls = sum(files[f"{name}.parquet"].rows or 0 for name in sampled or ["scores"])
    if artifact.address.facts.is_update:
        rows = folder.input_of(artifact, "advantages").rows("advantages")
        usage.trained_tokens = sum(len(row["advantages"]) for row in rows if row["kept"])
    return usage


def read_usage(folder: RunFolder, artifacts: Sequence[Artifact]) -> Usage:
    """Add up the cost of a run's artifacts, and of its verdicts."""
    verdicts = list(stored_verdicts(folder))
    old = [_from_tables(folder, each) for each in artifacts if "sampled_tokens" not in each.manifest.runtime]
    return Usage(
        judge_calls=count_calls(verdicts) + sum(each.judge_calls for each in old),
        judge_input_tokens=sum(each.input_tokens for each in verdicts),
        judge_output_tokens=sum(each.output_tokens for each in verdicts),
        sampled_tokens=sum(each.manifest.runtime.get("sampled_tokens", 0) for each in artifacts)
        + sum(each.sampled_tokens for each in old),
        trained_tokens=sum(each.summary.get("trained_tokens", 0) for each in artifacts)
        + sum(each.trained_tokens for each in old),
    )
