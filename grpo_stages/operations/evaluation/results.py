"""What `evaluate` returns: a model's figures with their intervals, and how it differs from another's."""

from collections import defaultdict
from statistics import fmean
from typing import Any

from pydantic import BaseModel

from ....storage import Artifact
from ....storage.best_round import MEASURES
from ....storage.status import HeldOut, thinning_of
from ...algorithms.paired import mean_interval, share_difference_interval, sign_flip_p
from ...algorithms.pass_rates import wilson_interval
from ...stages.common.scores import weighted_sum
from ...stages.evaluate import Settings

SIGNIFICANCE = 0.05
PerPrompt = dict[str, dict[str, float]]  # A summary's key -> each prompt's id and its value.


class PairedDifference(BaseModel):
    """The second model's score less the first one's, on the prompts that both have a score for."""

    measure: str
    value: float
    low: float | None
    high: float | None
    prompts: int
    better: int  # The prompts on which the second model scores higher.
    worse: int
    p_value: float
    is_significant: bool  # Whether the difference is more than noise, at the 5% level.


class Evaluation(HeldOut):
    """A model's figures on the prompts. `_low` and `_high` are the ends of 95% intervals."""

    model: str
    at: str | None  # The address of a run's policy.
    accuracy_low: float | None = None
    accuracy_high: float | None = None
    sampled_accuracy_low: float | None = None
    sampled_accuracy_high: float | None = None
    reward_low: float | None = None
    reward_high: float | None = None
    mean_length: float
    truncated: float
    rates: list[dict[str, Any]]  # The rows of the `rates` table, such as Pass@K.
    test_sets: dict[str, HeldOut]
    warnings: list[str]
    other: "Evaluation | None" = None
    difference: PairedDifference | None = None


def per_prompt(artifact: Artifact) -> PerPrompt:
    """Return each figure of the main test set prompt by prompt, if the evaluation has that figure."""
    rewards = Settings.model_validate(artifact.manifest.settings).rewards
    fixed = [each for each in rewards if each.kind != "reward_model"]
    scores = (
        {row["rollout_id"]: row for row in artifact.rows("scores")}
        if "scores" in artifact.table_names
        else {}
    )
    columns = ["rollout_id", "prompt_id", "correct", "test_set"]
    greedy, samples = (
        [
            row | scores.get(row["rollout_id"], {})
            for row in artifact.rows(name, columns)
            if row["test_set"] == "test"
        ]
        for name in ("rollouts", "samples")
    )
    scored = [row for row in samples or greedy if row.get("reward") is not None]
    values = {
        "accuracy": [(row, row["correct"]) for row in greedy],
        "sampled_accuracy": [(row, row["correct"]) for row in samples],
        "reward": [(row, row.get("reward")) for row in greedy],
        "fixed_reward": [(row, weighted_sum(fixed, row)) for row in scored],
    }
    result: PerPrompt = {}
    for key in (key for key in values if artifact.summary.get(key) is not None):
        found = defaultdict(list)
        for row, value in values[key]:
            if value is not None:
                found[row["prompt_id"]].append(float(value))
        result[key] = {prompt_id: fmean(own) for prompt_id, own in found.items()}
    return result


def evaluation_of(artifact: Artifact, values: PerPrompt, model: str, at: str | None) -> Evaluation:
    """Describe an `evaluate` artifact, whose figures by prompt are `values`."""
    ends: dict[str, Any] = {}
    for key in values.keys() - {"fixed_reward"}:
        interval = (mean_interval if key == "reward" else wilson_interval)(list(values[key].values()))
        ends[f"{key}_low"], ends[f"{key}_high"] = interval
    warnings = list(filter(None, [thinning_of(artifact, "The evaluation")]))
    return Evaluation(
        **artifact.summary, **ends, model=model, at=at, rates=artifact.rows("rates"), warnings=warnings
    )


def paired_difference(first: PerPrompt, second: PerPrompt) -> PairedDifference | None:
    """Compare two models by the first of `MEASURES` that both have. Return None if they share none."""
    for key, measure in MEASURES.items():
        old, new = first.get(key, {}), second.get(key, {})
        if differences := [new[prompt_id] - value for prompt_id, value in old.items() if prompt_id in new]:
            low, high = (mean_interval if measure == "reward" else share_difference_interval)(differences)
            p_value = sign_flip_p(differences)
            return PairedDifference(
                measure=measure,
                value=fmean(differences),
                low=low,
                high=high,
                prompts=len(differences),
                better=sum(each > 0 for each in differences),
                worse=sum(each < 0 for each in differences),
                p_value=p_value,
                is_significant=p_value < SIGNIFICANCE,
            )
    return None
