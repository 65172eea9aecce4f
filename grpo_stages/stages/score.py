"""Give each output the verifier's verdict and a reward: the weighted sum of the reward sources."""

import logging
from collections.abc import Iterator, Sequence
from functools import cache

from ...storage.artifact import Artifact, Row
from ..config import root as kinds
from ..config.root import Config, Reward, Section
from ..rewards import rules
from ..rewards.functions.function_source import source_id
from ..rewards.functions.user_function import NAN, RewardValue, TrainerState
from ..rewards.scorer import as_value
from ..rewards.verifier import Verifier
from .common.judging import FUNCTION_LOCATIONS, VERIFIER_LOCATIONS, outputs_of, report_errors, with_labels
from .common.model_rewards import learned_values, model_values
from .common.reasoning_steps import ReasoningStep, split_steps
from .common.sampling import mean
from .stage import Stage, StageContext, Summary

log = logging.getLogger("grpo_flow")


class Settings(Section):
    rewards: tuple[Reward, ...]
    sources: dict[str, str]  # Score column -> name and hash of its function.
    verifier: Verifier
    max_new_tokens: int
    step_delimiter: str


def settings(config: Config) -> Settings:
    return Settings(
        rewards=config.rewards,
        sources={r.column: source_id(r) for r in config.rewards if isinstance(r, kinds.FunctionReward)},
        verifier=Verifier.of(config),
        max_new_tokens=config.sampling.max_new_tokens,
        step_delimiter=config.process.delimiter,
    )


def _total(rewards: Sequence[Reward], values: Sequence[RewardValue]) -> float | None:
    """A source that does not apply is left out. One that failed leaves the output unscored."""
    if any(value.number is None and value.error and value != NAN for value in values):
        return None
    terms = [
        r.weight * value.number for r, value in zip(rewards, values, strict=True) if value.number is not None
    ]
    return sum(terms) if terms else None


def is_learned(reward: Reward) -> bool:
    return isinstance(reward, kinds.LearnedReward | kinds.ClassifierReward)


def weighted_sum(rewards: Sequence[Reward], scores: Row) -> float | None:
    return _total(rewards, [RewardValue(scores[reward.column]) for reward in rewards])


def _step_rows(
    rewards: Sequence[Reward], scores: Row, steps: Sequence[ReasoningStep], values: Sequence[RewardValue]
) -> Iterator[Row]:
    """A reward for the whole output joins the last step's."""
    for index, step in enumerate(steps):
        is_last = index + 1 == len(steps)
        numbers = [
            value.steps[index] if value.steps else value.number if is_last else None for value in values
        ]
        total = None if scores["reward"] is None else _total(rewards, list(map(RewardValue, numbers)))
        place = {
            "rollout_id": scores["rollout_id"],
            "step": index + 1,
            "end_token": step.end,
            "text": step.text,
        }
        yield (
            place
            | {"reward": total}
            | {reward.column: number for reward, number in zip(rewards, numbers, strict=True)}
        )


def learned_reward(rewards: Sequence[Reward], scores: Row) -> float | None:
    """The part of an output's reward that comes from models."""
    return weighted_sum(list(filter(is_learned, rewards)), scores)


def run(
    context: StageContext,
    settings: Settings,
    *,
    rollouts: Artifact,
    prompts: Artifact,
    reward_model: Artifact | None = None,
) -> Summary:
    resident, verifier, rows = context.resident, settings.verifier, rollouts.rows("rollouts")
    outputs = outputs_of(rows, resident.prompts(prompts))
    progress = TrainerState(
        context.seed, context.address.steps_before(verifier.steps_per_round), context.runtime.planned_steps
    )
    labels = resident.scorer.labels(verifier, outputs, progress)

    @cache
    def steps() -> list[list[ReasoningStep]]:
        return [split_steps(resident.tokenizer, row, settings.step_delimiter) for row in rows]

    def values_of(reward: Reward) -> list[RewardValue]:
        match reward:
            case kinds.MathAnswerReward():
                return labels if verifier.kind == reward.kind else resident.scorer.math_answer(outputs)
            case kinds.ExactMatchReward():
                return [as_value(rules.exact_match(output, reward.ignore_case)) for output in outputs]
            case kinds.FormatReward():
                return [as_value(rules.has_format(output)) for output in outputs]
            case kinds.LengthReward():
                return [
                    RewardValue(rules.length_reward(o, reward.target, settings.max_new_tokens))
                    for o in outputs
                ]
            case kinds.FunctionReward():
                shown = outputs
                if reward.per_step:
                    shown = [
                        o._replace(steps=[step.text for step in own])
                        for o, own in zip(outputs, steps(), strict=True)
                    ]
                return resident.scorer.call(reward, settings.sources[reward.column], shown, progress)
            case kinds.ClassifierReward():
                return model_values(
                    context, resident.classifier(reward.column), outputs, reward.max_tokens, reward.sigmoid
                )
            case kinds.LearnedReward():
                assert reward_model is not None
                return learned_values(
                    context, reward_model, rows, outputs, reward.sigmoid, settings.step_delimiter
                )

    columns = {reward.column: values_of(reward) for reward in settings.rewards}
    errors = [error for name, values in columns.items() for error in report_errors(name, outputs, values)]
    if not any(values is labels for values in columns.values()):
        errors += report_errors(verifier.kind, outputs, labels)
    scores = [
        {key: row[key] for key in ("rollout_id", "label", "correct")}
        | {"reward": _total(settings.rewards, values)}
        | {name: value.number for name, value in zip(columns, values, strict=True)}
        for row, *values in zip(with_labels(rows, labels), *columns.values(), strict=True)
    ]
    context.draft.write_table("scores", scores, list(columns))
    if any(value.steps for values in columns.values() for value in values):
        by_step = [
            step
            for row, own, *values in zip(scores, steps(), *columns.values(), strict=True)
            for step in _step_rows(settings.rewards, row, own, values)
        ]
        context.draft.write_table("steps", by_step, list(columns))
    context.draft.write_table("errors", errors)
    reward = mean(row["reward"] for row in scores)
    if reward is None:
        log.warning("%s: no output got a reward, so this step has nothing to learn from.", context.address)
    return {
        "reward": reward,
        "learned_reward": mean(learned_reward(settings.rewards, row) for row in scores),
        "sources": {name: mean(row[name] for row in scores) for name in columns},
        "accuracy": mean(row["correct"] for row in scores),
        "errors": len(errors),
    }


_LOCATIONS = VERIFIER_LOCATIONS | {"rewards": {"__all__": FUNCTION_LOCATIONS | {"model": True}}}
SCORE = Stage("score", run, settings, version=2, locations=_LOCATIONS, calls_functions=True)
