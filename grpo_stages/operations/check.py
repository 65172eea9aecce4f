"""Checking a config as far as is possible without loading weights."""

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import closing
from datetime import date
from pathlib import Path
from typing import Any

from ...storage import UserError
from ..config import Config, Function, LlmJudge, Runtime
from ..core.context_length import context_length, longrope_limit
from ..core.prompts import stored_prompt
from ..data.preference_pairs import read_pairs
from ..data.prompt_sets import PromptNeeds, PromptSet, PromptSets, load_prompt_sets
from ..data.rendering import Renderer
from ..engines.options import HostOptions
from ..engines.sampling.engine_choice import check_temperature, engine_for
from ..environments.chat_format import ChatFormat
from ..environments.checking import with_tools
from ..rewards.functions.function_source import functions_of, source_id
from ..rewards.functions.plugins import Plugin
from ..rewards.functions.user_function import UserFunction
from ..rewards.rules import ANSWER_CHECKS
from ..rewards.sandbox.programs import require_working
from ..scaling.cluster import address_of, require_ray
from ..stages import model, prompts
from .planned_calls import planned_calls


def _describe(found: PromptSet | None) -> dict[str, Any] | None:
    return found.summary() | {"columns": found.columns, "preview": found.preview} if found else None


def _required_columns(config: Config) -> dict[str, set[str]]:
    required = {}
    for function in functions_of(config).values():
        source_id(function)
        with closing(UserFunction(function)) as loaded:
            required[function.path] = loaded.start() - ({"environments"} if config.environment else set())
    return required


def _warnings(config: Config, sets: PromptSets, required: dict[str, set[str]]) -> Iterator[str]:
    from ..engines.devices.compute import Compute

    kept, runtime = sets.train.table.num_rows, Runtime.of(config)
    if sets.shortage:
        yield sets.shortage
    elif kept < config.prompts_per_step:
        yield f"A step takes {config.prompts_per_step} prompts and there are only {kept}, so it repeats some."
    if config.prompts_per_step < (workers := max(config.learner.processes, runtime.samplers)):
        yield f"A step has {config.prompts_per_step} groups for {workers} workers, so some will be idle."
    for path, names in required.items():
        if missing := sorted(names - set(sets.train.columns)):
            yield f"{path} needs {', '.join(missing)}, which {sets.train.source} has no column for."
    for judge in (config.judge, *config.rewards):
        if isinstance(judge, LlmJudge) and not os.environ.get(judge.api_key_env):
            yield f"{judge.api_key_env} is not set, so {judge.base_url} is sent no key."
    if isinstance(config.judge, Function) and config.judge.ranks and config.evaluation.max_prompts:
        yield "The judge only ranks, so evaluation does not ask it, and gives no accuracy."
    try:  # This is only a warning, because a config is often checked on one machine and trained on another.
        if runtime.uses_ray:
            require_ray()
        if not (runtime.uses_ray and address_of(runtime)):
            options = runtime.to(HostOptions)
            engine_for(
                options, Compute.choose(options.learner).device.type, shares_process=not runtime.uses_ray
            )
    except UserError as error:
        yield str(error)


def check_config(config: Config) -> dict[str, Any]:
    """Check the config's functions, models and data, and return the report that `grpo-flow check` shows.

    The report describes the prompt sets, estimates memory and disk, and lists warnings. A mistake such as a
    missing file or an unfit model raises a `UserError`.
    """
    check_temperature(config.sampling.engine, Runtime.of(config).max_temperature)
    required = _required_columns(config)
    for limits in config.unit_tests:
        require_working(limits)
    for path in (config.algorithm.advantage, config.algorithm.loss):
        Plugin.of(path)
    pairs = (
        read_pairs(config.reward_model.pairs) if config.reward_model and config.reward_model.pairs else None
    )

    from ..engines.models.loading import load_generation_config
    from .estimate import estimate, memory_warnings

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
    rows = sets.train.table.slice(0, 1).to_pylist()
    first = next(((stored_prompt(row), renderer.tools_of(json.loads(row["columns"]))) for row in rows), None)
    tools = first[1] if first and config.has_tools else None
    needs = estimate(config, configs, sets.longest_prompt)
    warnings = [*_warnings(config, sets, required), *renderer.unread_variables(), *memory_warnings(needs)]
    if first and first[1] and renderer.text(*first) == renderer.text(first[0]):
        warnings.append(
            "The chat template does not show the model which tools it has. Describe them in the prompt."
        )
    limit = longrope_limit(configs["policy"])
    if limit and config.data.max_prompt_tokens + config.sampling.max_new_tokens > limit:
        warnings.append(
            f"Past {limit} tokens this model's LongRoPE makes a log-prob depend on the batch, so a prompt "
            "and its completion must fit in that many. Longer prompts are left out."
        )
    tests = [each.table.num_rows for each in (sets.test, *sets.test_sets.values()) if each]
    calls = planned_calls(config, sets.train.table.num_rows, tests)
    if config.acting_judge and config.has_process_model:
        warnings.append(
            "The judge is also asked about the completions that label steps. Those are not counted."
        )
    return {
        "summary": [*sets.describe(), *([f"Preference pairs: {len(pairs):,}."] if pairs else [])],
        "train": _describe(sets.train),
        "test": _describe(sets.test),
        "rewards": [reward.score_column for reward in config.rewards],
        "rendered_prompt": first and renderer.text(*first),
        "rendered_prompt_tokens": first and len(renderer.ids(*first)),
        "rendered_exchange": tools and ChatFormat(renderer, eos_ids).example(tools),
        "estimate": needs,
        "judge_calls": sum(calls.values()),
        "judge_calls_by_use": calls,
        "warnings": warnings,
    }
