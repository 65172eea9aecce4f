"""Accuracy on held-out prompts, by the verifier: greedy, and with `evaluation.samples` also of K samples."""

import logging
from collections.abc import Hashable, Iterator, Sequence

from ...storage.artifact import Artifact, Row
from ..algorithms import pass_rates
from ..config.root import Config, Section
from ..data.prompt_table import PromptTable
from ..rewards.math.extraction import comparable, final_answer, visible_part
from ..rewards.math.numbers import plain_number
from ..rewards.verifier import Verifier
from .common.judging import VERIFIER_LOCATIONS, judge, outputs_of
from .common.model_rewards import learned_values
from .common.sampling import GroupSettings, by_group, length_summary, mean, sample_groups
from .stage import Stage, StageContext, Summary

log = logging.getLogger("grpo_flow")


class Settings(Section):
    max_prompts: int
    samples: int
    temperature: float
    max_new_tokens: int
    verifier: Verifier


def settings(config: Config) -> Settings:
    return Settings(
        max_prompts=config.evaluation.max_prompts,
        samples=config.evaluation.samples,
        temperature=config.evaluation.temperature or config.sampling.temperature,
        max_new_tokens=config.sampling.max_new_tokens,
        verifier=Verifier.of(config),
    )


def _vote(row: Row, verifier: Verifier) -> Hashable | None:
    """Equal numbers vote together, and other answers where they are spelt alike."""
    if verifier.kind != "math_answer":
        return visible_part(row["completion"], row["opens_think"]).strip() or None
    answer = final_answer(row["completion"], row["finish_reason"] == "stop", row["opens_think"])
    return None if answer is None else plain_number(answer) or comparable(answer)


def _rates(
    greedy: Sequence[Row], samples: Sequence[Row], settings: Settings
) -> Iterator[tuple[str, int, list[float]]]:
    """Each metric, its K, and its value on each prompt that has verdicts."""
    yield "greedy", 1, [float(row["correct"]) for row in greedy if row["correct"] is not None]
    groups = [
        group for group in by_group(samples).values() if all(row["correct"] is not None for row in group)
    ]
    verdicts = [[row["correct"] for row in group] for group in groups]
    votes = [[_vote(row, settings.verifier) for row in group] for group in groups]
    scores = [[row["score"] for row in group] for group in groups]
    for k in sorted({settings.samples, *(2**power for power in range(settings.samples.bit_length()))} - {0}):
        yield "pass", k, [pass_rates.pass_at_k(correct, k) for correct in verdicts]
        yield (
            "majority",
            k,
            [pass_rates.majority_at_k(*pair, k) for pair in zip(verdicts, votes, strict=True)],
        )
        yield (
            "best_of",
            k,
            [
                pass_rates.best_of_k(*pair, k)
                for pair in zip(verdicts, scores, strict=True)
                if None not in pair[1]
            ],
        )


def _test(
    context: StageContext,
    settings: Settings,
    policy: Artifact,
    table: PromptTable,
    name: str,
    reward_model: Artifact | None,
) -> tuple[list[Row], list[Row]]:
    def sample(group_size: int, temperature: float, tag: str) -> list[Row]:
        groups = GroupSettings(
            group_size=group_size, max_new_tokens=settings.max_new_tokens, temperature=temperature
        )
        prompts = table.shuffled(0, settings.max_prompts) if group_size else []
        rows = sample_groups(context, policy, prompts, groups, tag if name == "test" else f"{name}-{tag}")
        return [
            row | {"test_set": name, "score": None} for row in judge(context, rows, table, settings.verifier)
        ]

    greedy, samples = sample(1, 0, "g"), sample(settings.samples, settings.temperature, "s")
    if reward_model is not None:
        for row, value in zip(
            samples, learned_values(context, reward_model, samples, outputs_of(samples, table)), strict=True
        ):
            row["score"] = value.number
    return greedy, samples


def run(
    context: StageContext,
    settings: Settings,
    *,
    policy: Artifact,
    prompts: Artifact,
    reward_model: Artifact | None = None,
) -> Summary:
    results = {
        name: _test(context, settings, policy, context.resident.prompts(prompts, split), name, reward_model)
        for name, split in {
            "test": "test",
            **{name: f"test_{name}" for name in prompts.summary["named_tests"]},
        }.items()
    }
    rates = [
        {"test_set": name, "metric": metric, "k": k, "value": mean(values), "prompts": len(values)}
        | dict(zip(("low", "high"), pass_rates.wilson_interval(values), strict=True))
        for name, result in results.items()
        for metric, k, values in _rates(*result, settings)
        if values
    ]
    main = results["test"][0]
    if any(not 0 <= (row["label"] or 0) <= 1 for row in main):
        log.warning("The judge grades outside 0 to 1. Accuracy counts every grade from 0.5 up as correct.")
    summary = {"accuracy": mean(row["correct"] for row in main), "prompts": len(main), **length_summary(main)}
    context.draft.write_table("rollouts", [row for greedy, _ in results.values() for row in greedy])
    context.draft.write_table("samples", [row for _, samples in results.values() for row in samples])
    context.draft.write_table("rates", rates)
    context.draft.write_table("metrics", [summary])
    return summary


EVALUATE = Stage("evaluate", run, settings, version=2, locations=VERIFIER_LOCATIONS, calls_functions=True)
