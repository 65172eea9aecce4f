"""The model card of an export: where the model came from, and how it did on held-out prompts.

It is meant to be published, so it names files without their folders, and holds no prompt or endpoint.
"""

import re
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Any

import yaml

from ....storage import PINNED_MODELS, Artifact, RunFolder, read_status
from ....storage.status import changes_by_round
from ...config import Config, ConfigHistory, Data, Source

_USE = """\
```python
from transformers import {loader}, AutoTokenizer

FOLDER = "."  # The folder that holds this file, or this model's id on the hub.
tokenizer = AutoTokenizer.from_pretrained(FOLDER)
model = {loader}.from_pretrained(FOLDER)
```
"""


def _code(text: object) -> str:
    """Quote a user's text so that Markdown shows it as it is, also in a table."""
    return "`" + re.sub(r"[`|\s]+", " ", str(text)).strip() + "`"


def _name(location: str) -> str:
    return PurePosixPath(location).name if location.startswith("/") or "://" in location else location


def _source(source: Source) -> str:
    return _code(source.dataset or (_name(source.path) if source.path else f"the task {source.task}"))


def _change(key: str, new: Any) -> str:
    return f"{_code(key)} to {new}" if isinstance(new, int | float) else _code(key)


def _origins(folder: RunFolder) -> Iterator[str]:
    while (origin := folder.inheritance) and (parent := folder.record().parent):
        yield f"- The run was forked from {_code(_name(parent.path))}, before `{origin.at}`."
        folder = origin.parent


def _lineage(folder: RunFolder, weights: Artifact, config: Config) -> Iterator[str]:
    record, round = folder.record(), weights.address.round
    revision = folder.require(PINNED_MODELS).summary["revision"]
    yield f"- The policy began as {_code(_name(config.model.name))}" + (
        f" at {_code(revision)}." if revision else "."
    )
    if config.sft:
        yield f"- It had a supervised warm start of {config.sft.steps} steps."
    yield (
        f"- These are the weights of `{weights.address}`, after {record.steps_done(weights.address)} "
        f"steps of `{config.algorithm.name}`. That artifact's id is `{weights.id}`."
    )
    if digest := weights.summary.get("weights_digest"):
        yield f"- The run's digest of the weights is `{digest}`."
    for prompts in (each for each in folder.artifacts("prompts") if each.address.round <= round):
        data = Data.model_validate(prompts.manifest.settings["data"])
        sources, count = (
            ", ".join(map(_source, data.train_sources.values())),
            prompts.summary["train"]["kept"],
        )
        first = max(1, prompts.address.round)
        yield f"- From round {first} on, it had {count:,} training prompts from {sources}."
    yield (
        "- The reward was "
        + " + ".join(f"{r.weight:g} * {_code(r.score_column)}" for r in config.rewards)
        + "."
    )
    yield from _origins(folder)
    for first, changes in changes_by_round(record).items():
        if first <= round:
            listed = ", ".join(_change(key, new) for key, (_, new) in changes.items())
            yield f"- Round {first} changed {listed}."


def _results(folder: RunFolder, weights: Artifact) -> Iterator[str]:
    def cell(value: float | None, form: str) -> str:
        return "" if value is None else format(value, form)

    rows = [
        f"| {each.address.round} | {_code(name)} | {figures['prompts']} | {cell(figures['accuracy'], '.1%')} "
        f"| {cell(figures.get('sampled_accuracy'), '.1%')} | {cell(figures.get('reward'), '.3f')} |"
        for each in folder.artifacts("evaluate")
        if each.address.step is None and _is_before(folder, each, weights)
        for name, figures in ({"test": each.summary} | each.summary.get("test_sets", {})).items()
    ]
    if not rows:
        yield "The run had not been evaluated by then."
        return
    yield "The run measured its policy on held-out prompts at the end of each round.\n"
    yield "| round | test set | prompts | greedy accuracy | sampled accuracy | reward |"
    yield "| --- | --- | --- | --- | --- | --- |"
    yield from rows
    if read_status(str(folder)).warnings:
        yield "\nThe run gave warnings of reward hacking or of missing verdicts."


def _is_before(folder: RunFolder, evaluation: Artifact, weights: Artifact) -> bool:
    """Say whether an evaluation measured these weights, or earlier ones."""
    if evaluation.address.round == 0 and weights.address == PINNED_MODELS:
        return evaluation.manifest.inputs["policy"].id == weights.id
    record = folder.record()
    return record.steps_done(evaluation.address) <= record.steps_done(weights.address)


def history(folder: RunFolder, weights: Artifact) -> str:
    """Return the card's sections on the lineage and the results, up to the artifact `weights`."""
    config = ConfigHistory.of(folder).at(weights.address.round)
    return "\n".join(
        ["## Lineage\n", *_lineage(folder, weights, config), "\n## Results\n", *_results(folder, weights), ""]
    )


def policy_card(folder: RunFolder, weights: Artifact, is_adapter: bool) -> str:
    """Return the whole card of an exported policy."""
    pinned = folder.require(PINNED_MODELS)
    header: dict[str, Any] = {"library_name": "peft" if is_adapter else "transformers"}
    header |= {"pipeline_tag": "text-generation", "tags": ["grpo-flow", "reinforcement-learning"]}
    if pinned.summary["revision"]:
        header["base_model"] = pinned.manifest.settings["models"]["policy"]["name"]
    what = "a LoRA adapter, which needs peft and its base model" if is_adapter else "a language model"
    return (
        f"---\n{yaml.safe_dump(header)}---\n\n# {_code(folder.path.name)}\n\n"
        f"This is {what}. It was trained with grpo-flow.\n\n{_USE.format(loader='AutoModelForCausalLM')}\n"
        + history(folder, weights)
    )
