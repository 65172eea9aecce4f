"""Writing each reward source's values into an artifact, and reading them back, so that none is got twice."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ....storage import Artifact, Draft, Row
from ....storage.files import hash_value
from ...algorithms.means import mean
from ...core.rollouts import Rollouts
from ...rewards.outputs import RewardValue

# The input that holds the model of each kind of learned reward.
_MODEL_INPUTS = {"reward_model": "reward_model", "classifier": "scoring_models"}


def write_logged(
    draft: Draft, rollout_ids: Sequence[str], columns: Mapping[str, Sequence[RewardValue]]
) -> dict[str, float | None]:
    """Write what the functions reported besides their rewards, and return the mean of each number."""
    rows: list[Row] = []
    numbers: dict[str, list[float]] = {}
    for source, values in columns.items():
        for rollout_id, value in zip(rollout_ids, values, strict=True):
            for name, said in (value.logged or {}).items():
                number, text = (None, said) if isinstance(said, str) else (said, None)
                number = number if number is not None and math.isfinite(number) else None
                rows.append(
                    {"rollout_id": rollout_id, "source": source, "name": name, "number": number, "text": text}
                )
                if number is not None:
                    numbers.setdefault(f"{source}/{name}", []).append(number)
    if rows:
        draft.write_table("logged", rows)
    return {name: mean(values) for name, values in numbers.items()}


def stored_logged(artifact: Artifact, source: str | None) -> dict[str, dict[str, Any]]:
    """Return what one function reported besides its rewards, by rollout id."""
    logged: dict[str, dict[str, Any]] = {}
    for row in artifact.rows("logged") if "logged" in artifact.table_names else ():
        if row["source"] == source:
            said = row["number"] if row["text"] is None else row["text"]
            logged.setdefault(row["rollout_id"], {})[row["name"]] = said
    return logged


def stored_values(
    artifact: Artifact, column: str, sources: Collection[str], per_step: bool = False
) -> dict[str, RewardValue]:
    """Return a column of the table `scores` by rollout id, with the errors that `sources` reported."""
    errors = {row["rollout_id"]: row["error"] for row in artifact.rows("errors") if row["source"] in sources}
    steps: dict[str, tuple[float | None, ...]] = {}
    for step in artifact.rows("steps") if per_step and "steps" in artifact.table_names else ():
        steps[step["rollout_id"]] = (*steps.get(step["rollout_id"], ()), step[column])
    numbers, logged = (
        {row["rollout_id"]: row[column] for row in artifact.rows("scores")},
        stored_logged(artifact, column),
    )
    return {
        name: RewardValue(number, errors.get(name), steps.get(name), logged.get(name))
        for name, number in numbers.items()
    }


def model_score_keys(reward: Row, model_id: str | None, batch: Rollouts) -> list[str]:
    """Return a hash for each rollout of all that decides a learned reward's score of it."""
    model = hash_value([reward | {"weight": None}, model_id])
    return [hash_value([model, *each]) for each in zip(batch.prompt_id, batch.completion, strict=True)]


def stored_model_scores(scores: Artifact, rollouts: Artifact) -> dict[str, float]:
    """Return what models scored in an artifact's table `scores`, under their `model_score_keys`."""
    settings = scores.manifest.settings.get("scoring", scores.manifest.settings)
    batch = Rollouts.read(rollouts, columns=["rollout_id", "prompt_id", "completion"])
    rows, known = scores.rows("scores"), dict[str, float]()
    batch = batch.by_id([row["rollout_id"] for row in rows])
    for reward in (each for each in settings["rewards"] if each["kind"] in _MODEL_INPUTS):
        link = scores.manifest.inputs.get(_MODEL_INPUTS[reward["kind"]])
        numbers = (row[reward["name"] or reward["kind"]] for row in rows)
        keys = model_score_keys(reward, link.id if link else None, batch)
        known |= {key: number for key, number in zip(keys, numbers, strict=True) if number is not None}
    return known
