"""Reading a new run's prompts before any weights load, and fixing its length."""

import math
import tempfile
from datetime import date
from pathlib import Path
from typing import Any, NamedTuple

from ...storage import PINNED_PROMPTS, RunFolder, UserError
from ...storage.buckets.transfers import local_copy
from ..config import Config, stored_config
from ..core.context_length import context_length
from ..data.prompt_needs import PromptNeeds
from ..data.prompt_sets import PromptSets, load_prompt_sets
from ..data.readers.json_rows import require_short_first_line
from ..data.rendering import Renderer
from ..environments.checking import with_tools
from ..rewards.rules import ANSWER_CHECKS
from ..stages import model, prompts


class Preview(NamedTuple):
    """What round 0 would pin for a config."""

    model_configs: dict[str, Any]  # By role.
    renderer: Renderer
    eos_ids: list[int]
    sets: PromptSets


def refuse_huge_rows(config: Config) -> None:
    """Look at the start of the data files, which is quicker than importing any library."""
    for source in config.data.by_key.values():
        require_short_first_line(local_copy(source.path or ""))


def preview(config: Config) -> Preview:
    """Read the models' configs, the tokenizer and the prompts."""
    from ..engines.models.loading import load_generation_config

    settings = model.settings(config)
    with tempfile.TemporaryDirectory() as scratch:
        sources = {role: model.locate(pin, 0, Path(scratch, role)) for role, pin in settings.models.items()}
        configs, _ = model.check_roles(settings, sources)
        tokenizer = model.policy_tokenizer(settings, sources["policy"])
        declared = configs["policy"].get_text_config(), load_generation_config(sources["policy"])
    eos_ids, shown = model.eos_ids(tokenizer, *declared), prompts.settings(config)
    renderer = Renderer.of(tokenizer, config.data, date.today())
    renderer = with_tools(renderer, shown.toolset, eos_ids, shown.needs_environment_reward)
    wanted = PromptNeeds.of(config)
    sets = load_prompt_sets(
        config.data, wanted, renderer, context_length(configs["policy"]), ANSWER_CHECKS[wanted.gold]
    )
    return Preview(configs, renderer, eos_ids, sets)


def with_length(config: Config, train_size: int, earlier: Config | None = None) -> Config:
    """Fill in the numbers of steps that follow from the run's length.

    A run keeps those that it began with, which `earlier` has, so that adding rounds changes no earlier step.
    """
    optimizer, steps = config.optimizer, config.steps_per_round
    if earlier and config.epochs and config.epochs == earlier.epochs:
        steps = earlier.steps_per_round
    elif config.epochs:
        steps = (
            math.ceil(round(config.epochs * train_size / config.groups_per_step / max(1, config.rounds), 9))
            or 1
        )
    total, warmup, decay = steps * config.rounds, optimizer.warmup_steps, optimizer.decay_steps
    if optimizer.warmup_ratio:
        is_kept = earlier and earlier.optimizer.warmup_ratio == optimizer.warmup_ratio
        warmup = (
            earlier.optimizer.warmup_steps
            if earlier and is_kept
            else math.ceil(round(optimizer.warmup_ratio * total, 9))
        )
    if optimizer.schedule != "constant" and decay is None:
        decay = (earlier and earlier.optimizer.decay_steps) or max(1, total - warmup)
    optimizer = optimizer.model_copy(update={"warmup_steps": warmup, "decay_steps": decay})
    return config.model_copy(update={"steps_per_round": steps, "optimizer": optimizer})


def resettled(config: Config, old: Config) -> Config:
    """Let a number of steps that an override has set replace the epochs or the ratio that it came from."""
    if config.steps_per_round != old.steps_per_round and config.epochs == old.epochs:
        config = config.model_copy(update={"epochs": None})
    optimizer, before = config.optimizer, old.optimizer
    if optimizer.warmup_steps != before.warmup_steps and optimizer.warmup_ratio == before.warmup_ratio:
        config = config.model_copy(update={"optimizer": optimizer.model_copy(update={"warmup_ratio": 0.0})})
    return config


def with_late_decay(config: Config, old: Config, steps_done: int, rounds_left: int) -> Config:
    """Let a schedule that the run has just gained begin now, and by default last for the rounds to come."""
    optimizer = config.optimizer
    if old.optimizer.schedule != "constant" or optimizer.schedule == "constant":
        return config
    late = {
        "decay_after": optimizer.decay_after or steps_done,
        "decay_steps": optimizer.decay_steps or max(1, rounds_left) * config.steps_per_round,
    }
    return config.model_copy(update={"optimizer": optimizer.model_copy(update=late)})


def settled(config: Config, folder: RunFolder, earlier: Config | None = None) -> Config:
    """Return the config with its numbers of steps, for the run in this folder or for a fork of it."""
    if pinned := folder.exists() and folder.find(PINNED_PROMPTS):
        return with_length(config, pinned.summary["train"]["kept"], earlier or stored_config(folder))
    refuse_huge_rows(config)
    sets = preview(config).sets if config.epochs else None
    if sets and sets.shortage:
        raise UserError(sets.shortage)
    return with_length(config, sets.train.table.num_rows if sets else 0)
