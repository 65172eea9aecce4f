"""Run the user's own functions at the end of a round, and store the table that each returns."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pyarrow as pa

from ...storage import Artifact, PrunedError, first_line
from ..config import Config, Function, Section
from ..core.rollouts import Rollouts
from ..rewards.functions.plugins import Plugin
from .common.reward_samples import with_prompts
from .stage import Stage, StageContext, Summary

ARGUMENTS = ("round", "rollouts", "heldout", "model", "tokenizer")


class Settings(Section):
    """The settings of the `after_round` stage."""

    functions: tuple[Plugin, ...]


def settings(config: Config) -> Settings:
    """Take the functions from the config, with the current hash of each one's file."""
    return Settings(functions=tuple(filter(None, map(Plugin.of, config.after_round))))


def _scored(batch: Rollouts, scores: Artifact) -> Rollouts:
    return batch.join(scores, "scores") if batch and "scores" in scores.table_names else batch


def _as_table(function: Plugin, result: Any) -> pa.Table:
    """Turn what a function returned into a table. A dict of single values is one row."""
    import pandas as pd

    if isinstance(result, pa.Table):
        return result
    if isinstance(result, Mapping) and all(map(pd.api.types.is_scalar, result.values())):
        result = [result]
    if not isinstance(result, pd.DataFrame | pd.Series | Mapping | list | None):
        raise function.mistake(
            f"returned {result!r:.80}, which is not a DataFrame, a dict or a list of dicts"
        )
    try:
        frame = pd.DataFrame(result)
        frame = frame.reset_index(drop=not any(frame.index.names)).rename(columns=str)
        return pa.Table.from_pandas(frame, preserve_index=False).replace_schema_metadata()
    except (pa.ArrowException, ValueError, TypeError) as error:
        raise function.mistake(f"returned a table that Parquet cannot hold ({first_line(error)})") from error


def argument_names(function: Plugin) -> list[str]:
    """Return the arguments that a function takes. Raise a `UserError` if it needs one that it cannot get."""
    parameters = inspect.signature(function.loaded()).parameters.values()
    for each in parameters:
        if each.kind is each.VAR_KEYWORD:
            return list(ARGUMENTS)
        if each.name not in ARGUMENTS and each.default is each.empty:
            raise function.mistake(f"takes `{each.name}`, and can be given only: {', '.join(ARGUMENTS)}")
    return [each.name for each in parameters if each.name in ARGUMENTS]


def run(
    context: StageContext,
    settings: Settings,
    *,
    policy: Artifact,
    prompts: Artifact,
    rollouts: Sequence[Artifact],
    scores: Sequence[Artifact],
    evaluation: Artifact | None = None,
) -> Summary:
    """Write a table for each function, under its name. The numbers of a one-row table go into the summary."""

    def trained_on() -> Any:
        steps = []
        for sampled, scored in zip(rollouts, scores, strict=True):
            batch = with_prompts(_scored(Rollouts.read(sampled), scored), context.pinned.prompts(prompts))
            steps.append(
                Rollouts(batch.table.append_column("step", pa.repeat(sampled.address.step, len(batch))))
            )
        return Rollouts.concat(steps).table.to_pandas()

    def held_out() -> Any:
        return evaluation and _scored(Rollouts.read(evaluation), evaluation).table.to_pandas()

    def weights() -> str:
        if policy.is_pruned:
            raise PrunedError(f"Its function reads the weights of {policy.address}, which were pruned.")
        return str(policy.folder("policy"))

    offered: dict[str, Callable[[], Any]] = {
        "round": lambda: context.address.round,
        "rollouts": trained_on,
        "heldout": held_out,
        "model": weights,
        "tokenizer": lambda: str(context.pinned.model.folder("tokenizer")),
    }
    figures: dict[str, float] = {}
    for function in settings.functions:
        result = function(**{name: offered[name]() for name in argument_names(function)})
        name, table = Function(path=function.path).function_name, _as_table(function, result)
        context.draft.write_arrow(name, table)
        for column, value in table.to_pylist()[0].items() if table.num_rows == 1 else ():
            if isinstance(value, int | float) and math.isfinite(value):
                figures[f"{name}/{column}"] = value
    return {"figures": figures}


AFTER_ROUND = Stage(
    "after_round", run, settings, locations={"functions": {"__all__": {"path"}}}, is_optional=True
)
