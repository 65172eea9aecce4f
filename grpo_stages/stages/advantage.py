"""Turn rewards into advantages, one per completion token, as the method's recipe says."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ...storage import Artifact, Row, UserError
from ..algorithms.advantages import centred_advantages
from ..algorithms.estimators import ESTIMATORS, EstimatorSettings
from ..algorithms.means import mean
from ..algorithms.selection import Selection
from ..config import Config, added
from ..config.recipes import RECIPES
from ..core.log import log
from ..core.rollouts import Rollouts
from ..rewards.functions.plugins import Plugin
from .common.scores import read_scored
from .stage import Stage, StageContext, Summary


class Settings(EstimatorSettings):
    """The settings of the `advantage` stage. `function` is the user's advantage."""

    prompts_per_step: int
    function: Plugin | None
    selection: Selection | None = added(None)


def settings(config: Config) -> Settings:
    """Take this stage's settings from the config, with the method's defaults filled in."""
    algorithm = config.algorithm.resolved()
    function = Plugin.of(algorithm.advantage)
    return Settings.pick(algorithm, config, function=function, selection=Selection.of(config))


def _per_token(group: Rollouts, advantages: Iterable[Any]) -> list[list[float]]:
    return [
        [float(each) for each in value] if np.ndim(value) else [float(value)] * len(ids)
        for ids, value in zip(group.completion_ids, advantages, strict=True)
    ]


def _by_plugin(group: Rollouts, function: Plugin) -> list[list[float]]:
    rows = [
        row | {"steps": steps or None, "pair_id": None, "returns": None}
        for row, steps in zip(group.table.to_pylist(), group.steps, strict=True)
    ]
    returned = function(list(group.reward), rows)
    try:
        result = _per_token(group, returned)
    except (TypeError, ValueError):
        result = []
    is_finite = all(math.isfinite(value) for values in result for value in values)
    if not is_finite or list(map(len, result)) != list(map(len, group.completion_ids)):
        raise function.mistake(
            f"must return a finite number, or one for each token, for each of the {len(group)} rollouts of "
            f"{group.group_id[0]}, and returned {repr(returned)[:80]}"
        )
    return result


def _estimate(group: Rollouts, settings: Settings) -> list[list[float]]:
    if settings.function:
        return _by_plugin(group, settings.function)
    return _per_token(group, ESTIMATORS[RECIPES[settings.name].advantage](group, settings))


def _among(group: Rollouts, places: Sequence[int], settings: Settings) -> list[list[float]]:
    """Return advantages as if the group had only the rollouts at these places. The others get zeros."""
    if len(places) == len(group):
        return _estimate(group, settings)
    own = dict(zip(places, _estimate(group.take(places), settings), strict=True)) if places else {}
    return [own.get(place, [0.0] * len(ids)) for place, ids in enumerate(group.completion_ids)]


def add_advantages(batch: Rollouts, settings: Settings) -> tuple[Rollouts, list[Row]]:
    """Return the scored batch with its advantages, and a row of figures for each of its groups."""
    recipe, room = RECIPES[settings.name], settings.prompts_per_step
    batch.over_baseline = centred_advantages(batch.reward)
    groups, figures = batch.groups(), []
    for group in groups:
        places = settings.selection.places(group.reward) if settings.selection else range(len(group))
        group.advantages = _among(group, places, settings)
        has_signal, accuracy = any(map(any, group.advantages)), mean(group.correct)
        is_kept = bool(places) and (not recipe.drops_groups_without_signal or (has_signal and room > 0))
        room -= is_kept
        group.kept = [
            is_kept and place in places and (not recipe.takes_pairs or pair is not None)
            for place, pair in enumerate(group.pair_id)
        ]
        if recipe.has_critic:
            pairs = zip(group.advantages, group.values, strict=True)
            group.returns = [np.add(advantages, values or []).tolist() for advantages, values in pairs]
        figures.append(
            {
                "group_id": group.group_id[0],
                "scored": sum(reward is not None for reward in group.reward),
                "accuracy": accuracy,
                "has_signal": has_signal,
                # If all verdicts are equal, dividing by the std magnifies the noise of the other rewards.
                "unverified_signal": accuracy in (0, 1) and len(set(group.reward) - {None}) > 1,
                "kept": is_kept,
            }
        )
    return Rollouts.concat(groups), figures


def run(
    context: StageContext,
    settings: Settings,
    *,
    rollouts: Artifact,
    scores: Artifact,
    logprobs: Artifact | None = None,
) -> Summary:
    """Write each rollout's advantages, and whether the update keeps it."""
    batch = read_scored(rollouts, scores)
    if logprobs is not None:
        batch = batch.join(logprobs, "logprobs")
    if RECIPES[settings.name].has_critic and batch.values[0] is None:
        raise UserError(
            f"{settings.name} needs a critic's values. Fork at {context.address._replace(stage='logprobs')}."
        )
    batch, groups = add_advantages(batch, settings)
    if settings.selection and not any(batch.kept):
        log.warning("%s: no group's rewards differ, so this step trains nothing.", context.address)
    batch.write(context.draft, "advantages")
    context.draft.write_table("groups", groups)
    return {
        "no_signal": mean(not group["has_signal"] for group in groups),
        "unverified_signal": mean(group["unverified_signal"] for group in groups),
    }


ADVANTAGE = Stage("advantage", run, settings, locations={"function": {"path"}})
