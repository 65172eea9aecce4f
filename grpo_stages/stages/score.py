"""Give each rollout the verifier's verdict and a reward: the weighted sum of the reward sources."""

import math
from collections.abc import Iterator, Sequence
from functools import cache

from ...storage import Artifact, Difference, Draft, Row
from ..algorithms.means import mean
from ..config import Config, Reward, Section
from ..config.sections import rewards as kinds
from ..core.log import log
from ..core.rollouts import Rollouts
from ..environments.protocols import ENVIRONMENT_REWARD
from ..rewards import rules
from ..rewards.functions.function_source import source_id
from ..rewards.judges.questions import Grader
from ..rewards.outputs import RewardValue
from ..rewards.scorer import as_value, environment_values
from ..rewards.verifier import Verifier
from .common.conversations import require_same_function
from .common.judging import (
    FUNCTION_LOCATIONS,
    VERIFIER_LOCATIONS,
    report_errors,
    reward_inputs,
    set_labels,
    trainer_state,
)
from .common.model_rewards import learned_values, model_values
from .common.reasoning_steps import ReasoningStep, steps_of
from .common.scores import MAX_REWARD, learned_reward, total_reward, weighted_sum
from .stage import Stage, StageContext, Summary


class Settings(Section):
    """The settings of the `score` stage."""

    rewards: tuple[Reward, ...]
    sources: dict[str, str]  # Score column -> name and hash of its function.
    verifier: Verifier
    max_new_tokens: int
    step_delimiter: str


def settings(config: Config) -> Settings:
    """Take this stage's settings from the config, with the current hash of each reward function's file."""
    return Settings(
        rewards=config.rewards,
        sources={r.score_column: source_id(r) for r in config.rewards if isinstance(r, kinds.FunctionReward)},
        verifier=Verifier.of(config),
        max_new_tokens=config.sampling.max_new_tokens,
        step_delimiter=config.process.delimiter,
    )


def _step_rows(
    rewards: Sequence[Reward], scores: Row, steps: Sequence[ReasoningStep], values: Sequence[RewardValue]
) -> Iterator[Row]:
    """Yield a row for each reasoning step. A reward for the whole rollout is added to the last step's."""
    for index, step in enumerate(steps):
        is_last = index + 1 == len(steps)
        numbers = [
            value.steps[index] if value.steps else value.number if is_last else None for value in values
        ]
        total = None if scores["reward"] is None else total_reward(rewards, list(map(RewardValue, numbers)))
        place = {"rollout_id": scores["rollout_id"], "step": index + 1, "end_token": step.end}
        sources = {reward.score_column: number for reward, number in zip(rewards, numbers, strict=True)}
        yield place | {"text": step.text, "reward": total} | sources


def _write_logged(draft: Draft, rollout_ids: Sequence[str], columns: dict[str, list[RewardValue]]) -> Summary:
    """Write what the functions reported besides their rewards, and return the mean of each number."""
    rows: list[Row] = []
    numbers: dict[str, list[float]] = {}
    for source, values in columns.items():
        for rollout_id, value in zip(rollout_ids, values, strict=True):
            for name, said in (value.logged or {}).items():
                number, text = (None, said) if isinstance(said, str) else (said, None)
                number = number if number is not None and math.isfinite(number) else None
                rows.append(
                    {"rollout_id": rollout_id, "source": source, "name": name, "number": number, "text": text}
                )
                if number is not None:
                    numbers.setdefault(f"{source}/{name}", []).append(number)
    if rows:
        draft.write_table("logged", rows)
    return {name: mean(values) for name, values in numbers.items()}


def run(
    context: StageContext,
    settings: Settings,
    *,
    rollouts: Artifact,
    prompts: Artifact,
    reward_model: Artifact | None = None,
) -> Summary:
    """Write each reward source's value for each rollout, their weighted sum, and the verifier's verdict."""
    scorer, verifier, batch = context.scorer, settings.verifier, Rollouts.read(rollouts)
    table = context.pinned.prompts(prompts)
    outputs = reward_inputs(batch, table)
    steps_before = context.address.steps_before(verifier.steps_per_round)
    progress = trainer_state(context, steps_before)
    # With a budget, the `label` stage asks the verifier about a few rollouts instead.
    labels = (
        [RewardValue(None)] * len(batch)
        if verifier.has_budget
        else scorer.labels(verifier, outputs, progress)
    )
    set_labels(batch, labels, verifier)

    @cache
    def steps() -> list[list[ReasoningStep]]:
        return steps_of(context.pinned.tokenizer, batch, settings.step_delimiter)

    def values_of(reward: Reward) -> list[RewardValue]:
        match reward:
            case kinds.MathAnswerReward():
                is_known = verifier.kind == reward.kind and not verifier.has_budget
                return labels if is_known else scorer.by_gold(reward, verifier, outputs)
            case kinds.ExactMatchReward():
                return scorer.by_gold(reward, verifier, outputs)
            case kinds.FormatReward():
                return [as_value(rules.has_format(output)) for output in outputs]
            case kinds.LengthReward():
                return [
                    RewardValue(rules.length_reward(o, reward.target, settings.max_new_tokens))
                    for o in outputs
                ]
            case kinds.FunctionReward():
                shown, name = outputs, reward.score_column
                if environment_values(outputs, name):
                    require_same_function(rollouts, name, settings.sources[name], reward.kwargs)
                if reward.per_step:
                    shown = [
                        o._replace(steps=[step.text for step in own])
                        for o, own in zip(outputs, steps(), strict=True)
                    ]
                return scorer.ask(Grader(reward, settings.sources[name]), verifier, shown, progress)
            case kinds.LlmReward() | kinds.UnitTestsReward():
                return scorer.ask(Grader(reward), verifier, outputs, progress)
            case kinds.EnvironmentReward():  # A reply from the data set has had no environment.
                return environment_values(outputs, ENVIRONMENT_REWARD) or [RewardValue(None)] * len(outputs)
            case kinds.ClassifierReward():
                classifier = context.reward_models.classifier(reward.score_column)
                return model_values(context, classifier, outputs, reward.max_tokens, reward.sigmoid)
            case kinds.LearnedReward():
                assert reward_model is not None
                return learned_values(
                    context, reward_model, batch, outputs, reward.sigmoid, settings.step_delimiter
                )

    columns = {reward.score_column: values_of(reward) for reward in settings.rewards}
    errors = [error for name, values in columns.items() for error in report_errors(name, outputs, values)]
    if not any(values is labels for values in columns.values()):
        errors += report_errors(verifier.kind, outputs, labels)
    scores: list[Row] = [
        {"rollout_id": batch.rollout_id[index], "label": batch.label[index], "correct": batch.correct[index]}
        | {"reward": total_reward(settings.rewards, values, MAX_REWARD if context.version > 2 else math.inf)}
        | {name: value.number for name, value in zip(columns, values, strict=True)}
        for index, values in enumerate(zip(*columns.values(), strict=True))
    ]
    context.draft.write_table("scores", scores, list(columns))
    if any(value.steps for values in columns.values() for value in values):
        rows = zip(scores, steps(), *columns.values(), strict=True)
        by_step = [
            step for row, own, *values in rows for step in _step_rows(settings.rewards, row, own, values)
        ]
        context.draft.write_table("steps", by_step, list(columns))
    context.draft.write_table("errors", errors)
    logged = _write_logged(context.draft, batch.rollout_id, columns)
    reward = mean(row["reward"] for row in scores)
    if reward is None:
        log.warning("%s: no rollout got a reward, so this step has nothing to learn from.", context.address)
    by_source = {
        name: {
            "reward": mean(scores[at]["reward"] for at in own),
            "accuracy": mean(batch.correct[at] for at in own),
        }
        for name, own in table.sources(batch.prompt_id).items()
    }
    return {
        **({"logged": logged} if logged else {}),
        **({"by_source": by_source} if by_source else {}),
        "reward": reward,
        "learned_reward": mean(learned_reward(settings.rewards, row) for row in scores),
        "sources": {name: mean(row[name] for row in scores) for name in columns},
        "accuracy": mean(row["correct"] for row in scores),
        "errors": len(errors),
    }


_LOCATIONS = VERIFIER_LOCATIONS | {"rewards": {"__all__": FUNCTION_LOCATIONS | {"model": True}}}


def _may_round(artifact: Artifact, difference: Difference) -> bool:
    """Allow rounding in a model's own column, and in the total if it is the sum of the stored columns."""
    rewards = Settings.model_validate(artifact.manifest.settings).rewards
    if difference.column != "reward":
        return any(reward.is_learned and reward.score_column == difference.column for reward in rewards)
    return all(row["reward"] in (None, weighted_sum(rewards, row)) for row in artifact.rows("scores"))


SCORE = Stage(
    "score", run, settings, ("scorer", "reward_models"), version=3, locations=_LOCATIONS, may_round=_may_round
)
