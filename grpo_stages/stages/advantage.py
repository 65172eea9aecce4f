"""Turn rewards into advantages, one per completion token, as the method's recipe says."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from ...storage.artifact import Artifact, Row
from ...storage.errors import UserError
from ..algorithms import advantages as formulas
from ..config.recipes import RECIPES
from ..config.root import Config, Section
from ..rewards.functions.plugins import Plugin
from .common.sampling import by_group, joined, mean
from .stage import Stage, StageContext, Summary

PerToken = list[list[float]]  # For each output of a group.


class Settings(Section):
    name: str
    variance_coef: float
    gamma: float
    gae_lambda: float
    kl_coef: float
    ppo_kl: Literal["reference_in_reward", "old_in_loss"]
    prompts_per_step: int
    function: Plugin | None


def settings(config: Config) -> Settings:
    algorithm = config.algorithm.resolved()
    return Settings(
        **algorithm.model_dump(include=set(Settings.model_fields)),
        prompts_per_step=config.prompts_per_step,
        function=Plugin.of(algorithm.advantage),
    )


def _spread(group: Sequence[Row], values: Sequence[float]) -> PerToken:
    return [[value] * len(row["completion_ids"]) for row, value in zip(group, values, strict=True)]


def _by_gae(row: Row, settings: Settings) -> list[float]:
    rewards = [0.0] * len(row["completion_ids"])
    if row["reward"] is None:
        return rewards
    if settings.ppo_kl == "reference_in_reward" and settings.kl_coef:
        pairs = zip(row["old_logprobs"], row["reference_logprobs"], strict=True)
        rewards = [-settings.kl_coef * (old - reference) for old, reference in pairs]
    for end, reward in row["steps"] or [(-1, row["reward"])]:
        rewards[end] += reward or 0.0
    return formulas.generalised_advantages(rewards, row["values"], settings.gamma, settings.gae_lambda)


def _by_pairs(group: Sequence[Row], is_given: bool) -> list[float]:
    signs = [0.0] * len(group)
    pairs = [(0, 1)] if is_given else formulas.preference_pairs([row["reward"] for row in group])
    for better, worse in pairs:
        signs[better], signs[worse] = 1.0, -1.0
        group[better]["pair_id"] = group[worse]["pair_id"] = group[better]["rollout_id"]
    return signs


def _by_plugin(group: Sequence[Row], function: Plugin) -> PerToken:
    returned = function([row["reward"] for row in group], [dict(row) for row in group])
    try:
        result = [
            [float(each) for each in value] if np.ndim(value) else _spread([row], [float(value)])[0]
            for row, value in zip(group, returned, strict=True)
        ]
    except (TypeError, ValueError):
        result = []
    is_finite = all(math.isfinite(value) for values in result for value in values)
    if not is_finite or list(map(len, result)) != [len(row["completion_ids"]) for row in group]:
        raise function.mistake(
            f"must return a finite number, or one for each token, for each of the {len(group)} outputs of "
            f"{group[0]['group_id']}, and returned {repr(returned)[:80]}"
        )
    return result


def _advantages(group: Sequence[Row], settings: Settings, is_given: bool) -> PerToken:
    rewards = [row["reward"] for row in group]
    if settings.function is not None:
        return _by_plugin(group, settings.function)
    match RECIPES[settings.name].advantage:
        case "one":
            return _spread(group, [1.0] * len(group))
        case "correct":
            return _spread(group, [float(bool(row["correct"])) for row in group])
        case "pair":
            return _spread(group, _by_pairs(group, is_given))
        case "baseline":
            return _spread(group, [row["over_baseline"] for row in group])
        case "gae":
            return [_by_gae(row, settings) for row in group]
        case "normalised" if group[0]["steps"]:
            return formulas.process_advantages([row["steps"] for row in group])
        case "normalised":
            return _spread(group, formulas.outcome_advantages(rewards))
        case "centred":
            return _spread(group, formulas.centred_advantages(rewards))
        case "mean_variance":
            return _spread(group, formulas.mean_variance_advantages(rewards, settings.variance_coef))


def _read(rollouts: Artifact, scores: Artifact, logprobs: Artifact | None) -> list[Row]:
    verdicts = scores.table("scores").select(["rollout_id", "reward", "correct"]).to_pylist()
    rows = joined(rollouts.rows("rollouts"), verdicts, logprobs.rows("logprobs") if logprobs else [])
    steps: dict[str, list[tuple[int, float | None]]] = {}
    for step in scores.rows("steps") if "steps" in scores.table_names else ():
        steps.setdefault(step["rollout_id"], []).append((step["end_token"], step["reward"]))
    # REINFORCE's baseline is the batch's mean reward.
    for row, value in zip(rows, formulas.centred_advantages([row["reward"] for row in rows]), strict=True):
        row |= {
            "steps": steps.get(row["rollout_id"]),
            "over_baseline": value,
            "pair_id": None,
            "returns": None,
        }
    return rows


def run(
    context: StageContext,
    settings: Settings,
    *,
    rollouts: Artifact,
    scores: Artifact,
    logprobs: Artifact | None = None,
) -> Summary:
    recipe, rows = RECIPES[settings.name], _read(rollouts, scores, logprobs)
    context.resident.require_trust(settings.function)
    if recipe.has_critic and rows[0]["values"] is None:
        raise UserError(
            f"{settings.name} needs a critic's values. Fork at {context.address._replace(stage='logprobs')}."
        )
    groups: list[Row] = []
    for group_id, members in by_group(rows).items():
        advantages = _advantages(members, settings, rollouts.summary["is_given"])
        has_signal, accuracy = any(map(any, advantages)), mean(row["correct"] for row in members)
        is_kept = not recipe.drops_groups_without_signal or (
            has_signal and sum(group["kept"] for group in groups) < settings.prompts_per_step
        )
        for row, values in zip(members, advantages, strict=True):
            row |= {
                "advantages": values,
                "kept": is_kept and (recipe.loss != "dpo" or row["pair_id"] is not None),
            }
            if recipe.has_critic:
                row["returns"] = [
                    advantage + value for advantage, value in zip(values, row["values"], strict=True)
                ]
        groups.append(
            {
                "group_id": group_id,
                "scored": sum(row["reward"] is not None for row in members),
                "accuracy": accuracy,
                "has_signal": has_signal,
                # Where the verifier sees no difference, dividing by std blows other rewards' noise up.
                "unverified_signal": accuracy in (0, 1)
                and len({row["reward"] for row in members} - {None}) > 1,
                "kept": is_kept,
            }
        )
    context.draft.write_table("advantages", rows)
    context.draft.write_table("groups", groups)
    return {
        "no_signal": mean(not group["has_signal"] for group in groups),
        "unverified_signal": mean(group["unverified_signal"] for group in groups),
    }


ADVANTAGE = Stage("advantage", run, settings, locations={"function": {"path"}})
