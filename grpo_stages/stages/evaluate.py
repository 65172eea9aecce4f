"""Measure accuracy on held-out prompts, by the verifier.

Each prompt gets one greedy rollout, and `evaluation.samples` more for Pass@K and similar rates.
"""

from collections.abc import Hashable, Iterator

from ...storage import Artifact, Difference
from ..algorithms import pass_rates
from ..algorithms.means import mean
from ..config import Config, LlmJudge, added
from ..core.log import log
from ..core.rollouts import Rollouts
from ..data.prompt_table import PromptTable
from ..rewards.math.extraction import final_answer
from ..rewards.math.forms import comparable
from ..rewards.math.numbers import plain_number
from ..rewards.math.thinking import visible_part
from ..rewards.verifier import Verifier
from .common.conversations import TurnSettings
from .common.judging import VERIFIER_LOCATIONS, judge, reward_inputs
from .common.model_rewards import learned_values
from .common.sampling import DecodingSettings, GroupSettings, length_summary, sample_groups
from .stage import Stage, StageContext, Summary

MIN_JUDGED_SHARE = 0.5  # With verdicts on fewer of the prompts, no accuracy is given.


class Settings(DecodingSettings):
    """The settings of the `evaluate` stage."""

    max_prompts: int
    samples: int
    temperature: float
    max_new_tokens: int
    verifier: Verifier
    turns: TurnSettings | None = added(None)


def settings(config: Config) -> Settings:
    """Take this stage's settings from the config. The temperature defaults to that of training."""
    temperature = config.evaluation.temperature or config.sampling.temperature
    if isinstance(config.judge, LlmJudge):  # Accuracy needs each rollout's own grade, and not its rank.
        config = config.model_copy(update={"judge": config.judge.model_copy(update={"ranks": False})})
    return Settings.pick(
        config.evaluation,
        config.sampling,
        temperature=temperature,
        verifier=Verifier.of(config),
        turns=TurnSettings.of(config, repeats_tasks=True),
    )


def _votes(group: Rollouts, verifier: Verifier) -> Iterator[Hashable | None]:
    """Yield each rollout's answer for the majority vote, or None if it has no answer.

    Equal numbers count as the same answer. Other answers do if they are spelt alike.
    """
    texts = (
        whole if last is None else last for whole, last in zip(group.completion, group.reply, strict=True)
    )
    for text, reason, opens_think in zip(texts, group.finish_reason, group.opens_think, strict=True):
        if verifier.kind != "math_answer":
            yield visible_part(text, opens_think).strip() or None
        else:
            answer = final_answer(text, reason == "stop", opens_think)
            yield None if answer is None else plain_number(answer) or comparable(answer)


def _rates(greedy: Rollouts, samples: Rollouts, settings: Settings) -> Iterator[tuple[str, int, list[float]]]:
    """Yield each metric, its K, and its value on each prompt that has verdicts."""
    yield "greedy", 1, [float(correct) for correct in greedy.correct if correct is not None]
    groups = [group for group in samples.groups() if None not in group.correct]
    verdicts = [list(map(bool, group.correct)) for group in groups]
    votes = [list(_votes(group, settings.verifier)) for group in groups]
    scores = [[score for score in group.score if score is not None] for group in groups]
    ranked = [pair for pair in zip(verdicts, scores, strict=True) if len(pair[0]) == len(pair[1])]
    for k in sorted({settings.samples, *(2**power for power in range(settings.samples.bit_length()))} - {0}):
        yield "pass", k, [pass_rates.pass_at_k(correct, k) for correct in verdicts]
        yield "majority", k, [pass_rates.majority_at_k(a, b, k) for a, b in zip(verdicts, votes, strict=True)]
        yield "best_of", k, [pass_rates.best_of_k(*pair, k) for pair in ranked]


def _test(
    context: StageContext,
    settings: Settings,
    policy: Artifact,
    table: PromptTable,
    name: str,
    reward_model: Artifact | None,
) -> tuple[Rollouts, Rollouts]:
    """Return the greedy rollouts and the sampled rollouts of one test set, with their verdicts."""

    def sample(size: int, temperature: float, tag: str) -> Rollouts:
        groups = GroupSettings.pick(settings, group_size=size, temperature=temperature)
        prompts = table.shuffled(0, settings.max_prompts) if size else []
        batch = sample_groups(
            context, policy, table, prompts, groups, tag if name == "test" else f"{name}-{tag}"
        )
        if not settings.verifier.ranks:
            judge(context, batch, table, settings.verifier)
        batch.test_set = [name] * len(batch)
        return batch

    greedy, samples = sample(1, 0, "g"), sample(settings.samples, settings.temperature, "s")
    if reward_model is not None:
        values = learned_values(context, reward_model, samples, reward_inputs(samples, table))
        samples.score = [value.number for value in values]
    return greedy, samples


def run(
    context: StageContext,
    settings: Settings,
    *,
    policy: Artifact,
    prompts: Artifact,
    reward_model: Artifact | None = None,
) -> Summary:
    """Write the rollouts and rates of every test set. A `reward_model` ranks rollouts for best-of-K."""
    splits = {"test": "test"} | {name: f"test_{name}" for name in prompts.summary["named_tests"]}
    tables = {name: context.pinned.prompts(prompts, split) for name, split in splits.items()}
    results = {name: _test(context, settings, policy, tables[name], name, reward_model) for name in tables}
    parts = dict(results)  # Prompts that were held out of several sources are also measured source by source.
    places = [tables["test"].sources(batch.prompt_id) for batch in results["test"]]
    for source in places[0]:
        greedy, samples = (
            batch.take(own.get(source, [])) for batch, own in zip(results["test"], places, strict=True)
        )
        parts[f"test/{source}"] = greedy, samples
    rates = [
        {"test_set": name, "metric": metric, "k": k, "value": mean(values), "prompts": len(values)}
        | dict(zip(("low", "high"), pass_rates.wilson_interval(values), strict=True))
        for name, result in parts.items()
        for metric, k, values in _rates(*result, settings)
        if values
    ]
    main = results["test"][0]
    if any(not 0 <= (label or 0) <= 1 for label in main.label):
        log.warning("The judge grades outside 0 to 1. Accuracy counts every grade from 0.5 up as correct.")
    greedy, samples = (Rollouts.concat(batches) for batches in zip(*results.values(), strict=True))
    summary = {"accuracy": mean(main.correct), "prompts": len(main), **length_summary(main)}
    summary["sampled_accuracy"] = mean(results["test"][1].correct)
    verdicts = [*greedy.correct, *samples.correct]
    has_verifier = (settings.verifier.judge and not settings.verifier.ranks) or any(
        each is not None for each in verdicts
    )
    if context.version > 2 and has_verifier:  # Earlier versions counted prompts without a verdict too.
        judged = len(main) - main.correct.count(None)
        summary |= {"prompts": judged, "rollouts": len(verdicts), "unjudged": verdicts.count(None)}
        if judged < MIN_JUDGED_SHARE * len(main):
            summary["accuracy"] = None
        if results["test"][1].correct.count(None) > (1 - MIN_JUDGED_SHARE) * len(results["test"][1]):
            summary["sampled_accuracy"] = None
    greedy.write(context.draft, "rollouts")
    samples.write(context.draft, "samples")
    context.draft.write_table("rates", rates)
    context.draft.write_table("metrics", [summary])
    return summary


def _may_round(artifact: Artifact, difference: Difference) -> bool:
    """Allow rounding in the reward model's scores, and in the rates, some of which depend on them."""
    is_ranked = "reward_model" in artifact.manifest.inputs
    return is_ranked and (difference.column == "score" or difference.file == "rates.parquet")


EVALUATE = Stage(
    "evaluate",
    run,
    settings,
    ("sampler", "tools", "scorer", "reward_models"),
    version=3,
    locations=VERIFIER_LOCATIONS,
    is_optional=True,
    may_round=_may_round,
    files_of_answers=("rates.parquet",),  # The majority vote.
    trims_memory=True,
)
