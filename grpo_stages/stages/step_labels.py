"""Label reasoning steps by completing each prefix several times (Math-Shepherd, Wang et al. 2023)."""

import hashlib
import random
from collections.abc import Iterable, Sequence
from itertools import product
from pathlib import Path
from typing import NamedTuple

from ...storage import Artifact, Row
from ...storage.disk_list import DiskList
from ..algorithms.means import mean
from ..config import Config, Section
from ..core.rollouts import Rollouts
from .common.judging import judge
from .common.reasoning_steps import ReasoningStep, steps_of
from .common.reward_samples import SAMPLE_LOCATIONS, SampleSettings, gather_samples
from .common.sampling import complete
from .stage import Stage, StageContext, Summary

TOKEN_COLUMNS = ("prompt_ids", "completion_ids", "finish_reason", "opens_think")


class Settings(Section):
    """The settings of the `step_labels` stage."""

    sampling: SampleSettings
    delimiter: str
    completions: int
    max_outputs: int


def settings(config: Config) -> Settings:
    """Take this stage's settings from a config that has a reward model."""
    return Settings.pick(config.process, sampling=SampleSettings.of(config))


class _Prefix(NamedTuple):
    """A rollout up to the end of one of its reasoning steps."""

    rollout: int  # Its index in the batch.
    number: int
    step: ReasoningStep
    is_heldout: bool


def _some_distinct(
    batches: Iterable[Rollouts], count: int, generator: random.Random, folder: Path
) -> Rollouts:
    """Choose up to `count` distinct labelled rollouts at random. The batches are kept on disk meanwhile."""
    places: dict[bytes, tuple[int, int]] = {}
    with DiskList[Rollouts](folder) as stored:
        for batch in batches:
            number = stored.append(batch)
            for index, key in enumerate(zip(batch.prompt_id, batch.completion_ids, strict=True)):
                if batch.label[index] is not None:
                    places[hashlib.sha256(repr(key).encode()).digest()] = number, index
        chosen = generator.sample([*places.values()], min(len(places), count))
        return Rollouts.concat([stored[number].take([index]) for number, index in chosen])


def _prefixes(context: StageContext, batch: Rollouts, first_heldout: int, delimiter: str) -> list[_Prefix]:
    """Return each distinct prefix once."""
    prefixes: dict[tuple[object, ...], _Prefix] = {}
    for index, steps in enumerate(steps_of(context.pinned.tokenizer, batch, delimiter)):
        for number, step in enumerate(steps, 1):
            key = index >= first_heldout, batch.prompt_id[index], *batch.completion_ids[index][: step.end + 1]
            prefixes.setdefault(key, _Prefix(index, number, step, index >= first_heldout))
    return list(prefixes.values())


def _complete(
    context: StageContext, policy: Artifact, batch: Rollouts, prefixes: Sequence[_Prefix], settings: Settings
) -> Rollouts:
    """Sample a group of whole rollouts that begin with each prefix, within the usual token limit."""
    members = list(product(enumerate(prefixes), range(settings.completions)))
    chosen = [prefix for (_, prefix), _ in members]
    completions = batch.take(prefix.rollout for prefix in chosen)
    completions.group_id = [f"{batch.rollout_id[prefix.rollout]}/{prefix.number}" for prefix in chosen]
    completions.rollout_id = [f"{context.address}:c{index}.{member}" for (index, _), member in members]
    tokens = [batch.completion_ids[prefix.rollout][: prefix.step.end + 1] for prefix in chosen]
    complete(context, policy, completions, settings.sampling.groups, tokens)
    return completions


def run(
    context: StageContext,
    settings: Settings,
    *,
    policy: Artifact,
    prompts: Artifact,
    rollouts: Sequence[Artifact] = (),
    scores: Sequence[Artifact] = (),
) -> Summary:
    """Write a label for each reasoning step of some rollouts, and the completions that decided it."""
    table, generator = context.pinned.prompts(prompts), random.Random(context.seed)
    samples, heldout = gather_samples(
        context, settings.sampling, policy, table, rollouts, scores, TOKEN_COLUMNS, is_first=not rollouts
    )
    chosen = [
        _some_distinct(each, settings.max_outputs, generator, context.draft.path)
        for each in (samples, [heldout])
    ]
    batch, limit = Rollouts.concat(chosen), settings.sampling.groups.max_new_tokens
    prefixes = _prefixes(context, batch, len(chosen[0]), settings.delimiter)
    unfinished = [
        each for each in prefixes if each.step.end + 1 < min(limit, len(batch.completion_ids[each.rollout]))
    ]
    completions = _complete(context, policy, batch, unfinished, settings)
    judge(context, completions, table, settings.sampling.verifier)
    verdicts = {group.group_id[0]: group.correct for group in completions.groups()}
    labels: list[Row] = []
    for index, number, step, is_heldout in prefixes:
        # A last step has nothing to complete, and takes the rollout's own verdict.
        share = mean(verdicts.get(f"{batch.rollout_id[index]}/{number}", [batch.correct[index]]))
        labels.append(
            {"rollout_id": batch.rollout_id[index], "prompt_id": batch.prompt_id[index]}
            | {"step": number, "end_token": step.end, "prefix": step.prefix, "heldout": is_heldout}
            | {"soft_label": share, "hard_label": None if share is None else share > 0}
        )
    completions.write(context.draft, "completions")
    context.draft.write_table("labels", labels)
    positive = mean(label["hard_label"] for label in labels)
    return {"steps": len(labels), "completions": len(completions), "positive": positive}


STEP_LABELS = Stage(
    "step_labels", run, settings, ("sampler", "scorer"), version=2, locations=SAMPLE_LOCATIONS
)
