"""Beginning a new phase: what its settings make the run pin or train again, and whether they can work."""

import tempfile
from contextlib import closing
from pathlib import Path

from ...storage import PINNED_MODELS, PINNED_PROMPTS, Address, Artifact, RunFolder, UserError
from ...storage.record import Phase, Renewal
from ..config import Config, Function
from ..data.prompt_needs import PromptNeeds
from ..data.prompt_table import PromptTable
from ..execution.job import last_stage_of_round
from ..rewards.functions.function_source import functions_of, source_id
from ..rewards.functions.plugins import Plugin
from ..rewards.functions.user_function import UserFunction
from ..rewards.judges.questions import Grader
from ..stages import after_round, model, prompts
from ..stages.pinned import PinnedInputs
from .changes import changed_settings


def phase_of(config: Config, first_round: int = 0, renews: list[Renewal] | None = None) -> Phase:
    """Return the record of a phase with this config."""
    return Phase(
        config=config.model_dump(mode="json"),
        round_ends_with=last_stage_of_round(config).name,
        first_round=first_round,
        renews=renews or [],
    )


def start_of(round: int) -> Address:
    """Return the first address that a round can have."""
    return Address(round, 0, "scoring_models")


def next_open_round(folder: RunFolder) -> int:
    """Return the first round that has not begun. One that has only pinned its new inputs has not."""
    begun = [each.round for each in folder.addresses() if not each.facts.pins_inputs]
    if origin := folder.inheritance:
        begun.append(origin.at.round - (origin.at == start_of(origin.at.round)))
    return 1 + max(begun, default=0)


def _prompts_before(folder: RunFolder, round: int) -> Artifact:
    return folder.newest("prompts", round - 1) or folder.require(PINNED_PROMPTS)


def _judge(config: Config) -> str | None:
    judge = config.acting_judge
    name = judge.lasting_name if isinstance(judge, Function) else None
    return Grader(judge, name).identity if judge else None


def is_new_reward_model(before: Config, config: Config) -> bool:
    """Say whether the config has a reward model that cannot continue from the one before."""
    keys = {"name", "revision", "label", "lora", "supervision"}
    old, new = (each.reward_model and each.reward_model.model_dump(include=keys) for each in (before, config))
    return new is not None and new != old


def _lacks_what_is_needed(pinned: Artifact, config: Config) -> bool:
    """Say whether the pinned prompts were read without something that this config needs of them."""
    had, needs = PromptNeeds.model_validate(pinned.manifest.settings["needs"]), PromptNeeds.of(config)
    has_answers = PromptTable(pinned.table("test"), pinned.summary["train"]).has_answers
    return (
        (needs.needs_gold and not has_answers)
        or (needs.needs_solutions and not had.needs_solutions)
        or not set(needs.tests_columns) <= set(had.tests_columns)
        or bool(needs.evaluation_prompts and not pinned.summary["test"])
    )


def _renewals(pinned: Artifact, before: Config, config: Config, rereads: bool) -> list[Renewal]:
    old, new = before.reward_model, config.reward_model
    is_new_model, has_new_pairs = (
        is_new_reward_model(before, config),
        bool(new and new.pairs != (old and old.pairs)),
    )
    needs_other_examples = (
        old and new and (old.loss != new.loss or "process" in (old.supervision, new.supervision))
    )
    is_due: dict[Renewal, object] = {
        "scoring_models": is_new_model or model.settings(before).models != model.settings(config).models,
        "prompts": rereads
        or before.data != config.data
        or has_new_pairs
        or _lacks_what_is_needed(pinned, config),
        "reward_model": is_new_model,
        "examples": _judge(before) != _judge(config)
        or (is_new_model and (old is None or has_new_pairs or needs_other_examples)),
    }
    return [name for name, value in is_due.items() if value]


def has_new_prompts(folder: RunFolder, config: Config, round: int) -> bool:
    """Read the config's data, and say whether it differs from what was pinned before this round."""
    pinned = _prompts_before(folder, round)
    _, sets = prompts.read(PinnedInputs(folder), prompts.settings(config), pinned)
    tables = {
        "train": sets.train,
        "test": sets.test,
        **{f"test_{n}": each for n, each in sets.test_sets.items()},
    }
    return any(
        name not in pinned.table_names or not each.table.equals(pinned.table(name))
        for name, each in tables.items()
        if each
    )


def require_room(folder: RunFolder, round: int, before: Config, config: Config) -> None:
    """Raise a `UserError` if longer rollouts would not fit the model's context."""
    context = folder.require(PINNED_MODELS).summary["context_length"]
    longest = _prompts_before(folder, round + 1).summary["longest_prompt"]
    if config.sampling.max_new_tokens > max(before.sampling.max_new_tokens, context - longest):
        raise UserError(
            f"The model's context of {context} tokens has no room for sampling.max_new_tokens "
            f"({config.sampling.max_new_tokens}) after the longest prompt. "
            "Lower sampling.max_new_tokens, or fork at round-000/prompts."
        )


def _check_models(before: Config, config: Config) -> None:
    new = model.settings(config).new_since(model.settings(before))
    with tempfile.TemporaryDirectory() as scratch:
        model.check_roles(
            new, {role: model.locate(pin, 0, Path(scratch, role)) for role, pin in new.models.items()}
        )


def _check_functions(before: Config, config: Config) -> None:
    known = [each.path for each in functions_of(before).values()]
    for function in functions_of(config).values():
        source_id(function)
        if function.path not in known:
            with closing(UserFunction(function)) as loaded:
                loaded.start()
    for plugin in filter(None, map(Plugin.of, config.plugins)):
        plugin.loaded()
    for plugin in after_round.settings(config).functions:
        after_round.argument_names(plugin)


def next_phase(folder: RunFolder, round: int, before: Config, config: Config, rereads: bool) -> Phase | None:
    """Return the phase in which `config` follows `before` from this round on, or None if nothing changes.

    With `rereads`, the phase also takes up what has changed in the data. A config that cannot work raises a
    `UserError` here, before the run records it.
    """
    _check_functions(before, config)
    if any(
        key.startswith("reward_model.pairs") for key in changed_settings(before, config)
    ) and not is_new_reward_model(before, config):
        raise UserError(
            "reward_model.pairs are read only for a new reward model. To add preference pairs to this one, "
            f"use `grpo-flow labels import {folder} FILE`."
        )
    require_room(folder, round - 1, before, config)
    renews = _renewals(pinned := _prompts_before(folder, round), before, config, False)
    if (rereads or "prompts" in renews) and has_new_prompts(folder, config, round):
        renews = _renewals(pinned, before, config, True)
    if "scoring_models" in renews:
        _check_models(before, config)
    return phase_of(config, round, renews) if renews or config != before else None
