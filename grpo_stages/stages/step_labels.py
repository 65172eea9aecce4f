"""Label reasoning steps by completing each prefix several times (Math-Shepherd, Wang et al. 2023)."""

import hashlib
import random
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path

from ...storage.artifact import Artifact, Row
from ...storage.disk_list import DiskList
from ..config.root import Config, Section
from ..core.seeds import derive_seed
from ..data.prompt_table import PromptTable
from ..engines.protocols import Request
from .common.judging import VERIFIER_LOCATIONS, judge
from .common.reasoning_steps import split_steps
from .common.sampling import complete, mean, sampled_columns
from .reward_data import Sampling, gather_samples
from .stage import Stage, StageContext, Summary

TOKEN_COLUMNS = ("prompt_ids", "completion_ids", "finish_reason", "opens_think")


class Settings(Section):
    sampling: Sampling
    delimiter: str
    completions: int
    max_outputs: int


def settings(config: Config) -> Settings:
    return Settings(
        sampling=Sampling.of(config), **config.process.model_dump(include=set(Settings.model_fields))
    )


def _some_distinct(rollouts: Iterable[Row], count: int, generator: random.Random, folder: Path) -> list[Row]:
    """A random choice among the distinct labelled outputs, which meanwhile wait on disk."""
    places: dict[bytes, int] = {}
    with DiskList[Row](folder) as stored:
        for row in rollouts:
            if row["label"] is not None:
                key = hashlib.sha256(repr((row["prompt_id"], row["completion_ids"])).encode())
                places[key.digest()] = stored.append(row)
        return [stored[place] for place in generator.sample([*places.values()], min(len(places), count))]


def _steps(context: StageContext, rollouts: Sequence[Row], delimiter: str, is_heldout: bool) -> list[Row]:
    """Each distinct prefix once."""
    steps: dict[tuple[object, ...], Row] = {}
    for row in rollouts:
        for number, step in enumerate(split_steps(context.resident.tokenizer, row, delimiter), 1):
            steps.setdefault(
                (row["prompt_id"], *row["completion_ids"][: step.end + 1]),
                row | {"step": number, "end_token": step.end, "prefix": step.prefix, "heldout": is_heldout},
            )
    return list(steps.values())


def _complete(context: StageContext, policy: Artifact, steps: Sequence[Row], settings: Settings) -> list[Row]:
    """Whole outputs that begin with each step's prefix, within the token limit of any other output."""
    groups = settings.sampling.groups
    rows: list[Row] = [
        step
        | {
            "group_id": f"{step['rollout_id']}/{step['step']}",
            "rollout_id": f"{context.address}:c{index}.{member}",
        }
        for index, step in enumerate(steps)
        for member in range(settings.completions)
    ]
    prefixes = [row["completion_ids"][: row["end_token"] + 1] for row in rows]
    requests = [
        Request(
            [*row["prompt_ids"], *prefix],
            derive_seed(context.seed, row["rollout_id"]),
            groups.max_new_tokens - len(prefix),
        )
        for row, prefix in zip(rows, prefixes, strict=True)
    ]
    completions, digest = complete(context, policy, requests, groups)
    return [
        row | sampled_columns(context, completion, digest, prefix)
        for row, completion, prefix in zip(rows, completions, prefixes, strict=True)
    ]


def run(
    context: StageContext,
    settings: Settings,
    *,
    policy: Artifact,
    prompts: Artifact,
    rollouts: Sequence[Artifact] = (),
    scores: Sequence[Artifact] = (),
) -> Summary:
    table: PromptTable = context.resident.prompts(prompts)
    samples, heldout = gather_samples(
        context, settings.sampling, policy, table, rollouts, scores, TOKEN_COLUMNS
    )
    generator, steps = random.Random(context.seed), []
    for candidates, is_heldout in ((chain.from_iterable(samples), False), (iter(heldout), True)):
        chosen = _some_distinct(candidates, settings.max_outputs, generator, context.draft.path)
        steps += _steps(context, chosen, settings.delimiter, is_heldout)

    limit = settings.sampling.groups.max_new_tokens
    unfinished = [step for step in steps if step["end_token"] + 1 < min(limit, len(step["completion_ids"]))]
    completions = judge(
        context, _complete(context, policy, unfinished, settings), table, settings.sampling.verifier
    )
    verdicts: dict[str, list[bool | None]] = {}
    for row in completions:
        verdicts.setdefault(row["group_id"], []).append(row["correct"])
    for step in steps:  # A last step has nothing to complete, and takes the output's own verdict.
        share = mean(verdicts.get(f"{step['rollout_id']}/{step['step']}", [step["correct"]]))
        step |= {"soft_label": share, "hard_label": None if share is None else share > 0}
    context.draft.write_table("completions", completions)
    context.draft.write_table("labels", steps)
    return {
        "steps": len(steps),
        "completions": len(completions),
        "positive": mean(step["hard_label"] for step in steps),
    }


STEP_LABELS = Stage(
    "step_labels", run, settings, version=2, locations={"sampling": VERIFIER_LOCATIONS}, calls_functions=True
)
