"""Checking a config as far as is possible without loading weights."""

import json
import os
from collections.abc import Iterator
from contextlib import closing
from typing import Any

from ...storage import UserError
from ..config import Config, Function, LlmJudge, Runtime
from ..core.context_length import longrope_limit
from ..core.prompts import stored_prompt
from ..data.preference_pairs import read_pairs
from ..data.prompt_set import PromptSet
from ..data.prompt_sets import PromptSets
from ..engines.options import HostOptions
from ..engines.sampling.engine_choice import check_temperature, engine_for
from ..environments.chat_format import ChatFormat
from ..rewards.functions.function_source import functions_of, source_id
from ..rewards.functions.plugins import Plugin
from ..rewards.functions.user_function import UserFunction
from ..rewards.math.checker import AnswerChecker
from ..rewards.math.references import reference_answers
from ..rewards.sandbox.programs import require_working
from ..rewards.verifier import Verifier
from ..scaling.cluster import address_of, require_ray
from .planned_calls import planned_calls
from .starting import preview, refuse_huge_rows, with_length
from .trial_calls import trial_calls


def _describe(found: PromptSet | None) -> dict[str, Any] | None:
    return found.summary() | {"columns": found.columns, "preview": found.preview} if found else None


def _required_columns(config: Config) -> dict[str, set[str]]:
    required = {}
    for function in functions_of(config).values():
        source_id(function)
        with closing(UserFunction(function)) as loaded:
            required[function.path] = loaded.start() - ({"environments"} if config.environment else set())
    return required


def _unknown_golds(sets: PromptSets) -> Iterator[str]:
    """Yield a warning for each set with reference answers that look like maths, but cannot be parsed."""
    with closing(AnswerChecker()) as checker:
        for found in sets.all:
            chunks = (chunk.unique().to_pylist() for chunk in found.table["answer"].chunks)
            golds = dict.fromkeys(gold for chunk in chunks for gold in chunk if gold and not gold.isdigit())
            if unknown := [gold for gold in golds if reference_answers(gold) and not checker.can_read(gold)]:
                examples = ", ".join(repr(gold[-60:]) for gold in unknown[:10])
                yield (
                    f"The checker cannot read {len(unknown):,} reference answer(s) of {found.source}, so it "
                    f"accepts only the same spelling: {examples}. Correct them."
                )


def _warnings(config: Config, sets: PromptSets, required: dict[str, set[str]]) -> Iterator[str]:
    from ..engines.devices.compute import Compute

    kept, runtime = sets.train.table.num_rows, Runtime.of(config)
    yield from sets.warnings
    if Verifier.of(config).kind == "math_answer" or any(
        each.kind == "math_answer" for each in config.rewards
    ):
        yield from _unknown_golds(sets)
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


def check_config(config: Config, call: bool = False) -> dict[str, Any]:
    """Check the config's functions, models and data, and return the report that `grpo-flow check` shows.

    The report describes the prompt sets, estimates memory and disk, and lists warnings. A mistake such as a
    missing file or an unfit model raises a `UserError`. With `call`, each of the user's functions is tried.
    """
    refuse_huge_rows(config)
    check_temperature(config.sampling.engine, Runtime.of(config).max_temperature)
    required = _required_columns(config)
    for limits in config.unit_tests:
        require_working(limits)
    for path in config.plugins:
        Plugin.of(path)
    pairs = (
        read_pairs(config.reward_model.pairs) if config.reward_model and config.reward_model.pairs else None
    )

    from .estimate import estimate, memory_warnings

    configs, renderer, eos_ids, sets = preview(config)
    config = with_length(config, sets.train.table.num_rows)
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
            "The judge is also asked about the completions that are sampled to label reasoning steps. "
            "The planned calls do not include those."
        )
    summary = [*sets.describe(), *([f"Preference pairs: {len(pairs):,}."] if pairs else [])]
    if config.epochs:
        summary.append(
            f"{config.epochs:g} epoch(s) are {config.rounds} round(s) of {config.steps_per_round} steps."
        )
    if config.curriculum:
        most = config.curriculum.max_factor * config.prompts_per_step
        summary.append(f"With the curriculum, a step may sample up to {most:g} groups, which can cost more.")
    if config.overlap.lag:
        summary.append(f"Sampling runs {config.overlap.lag} step(s) ahead of the updates.")
    return {
        "summary": summary,
        "train": _describe(sets.train),
        "test": _describe(sets.test),
        "rewards": [reward.score_column for reward in config.rewards],
        "rendered_prompt": first and renderer.text(*first),
        "rendered_prompt_tokens": first and len(renderer.ids(*first)),
        "rendered_exchange": tools and ChatFormat(renderer, eos_ids).example(tools),
        "steps": config.rounds * config.steps_per_round,
        "trial_values": trial_calls(config, sets.train, renderer) if call and not sets.shortage else None,
        "estimate": needs,
        "judge_calls": sum(calls.values()),
        "judge_calls_by_use": calls,
        "warnings": warnings,
    }
