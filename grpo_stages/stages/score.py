"""Give each rollout the verifier's verdict and a reward: the weighted sum of the reward sources."""

import math
from collections.abc import Iterator, Sequence

from ...storage import Artifact, Difference, Draft, Row
from ..algorithms.means import mean
from ..config import Config, Reward, Section
from ..core.log import log
from ..core.rollouts import Rollouts
from ..rewards.outputs import RewardValue
from ..rewards.scorer import environment_values
from ..rewards.verifier import Verifier
from .common.conversations import require_same_function
from .common.judging import report_errors, reward_inputs, set_labels, trainer_state
from .common.reasoning_steps import ReasoningStep
from .common.reward_values import REWARD_LOCATIONS, RewardSources, function_sources
from .common.scores import MAX_REWARD, learned_reward, score_rows, total_reward, weighted_sum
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
        sources=function_sources(config),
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
    scoring_models: Artifact | None = None,
) -> Summary:
    """Write each reward source's value for each rollout, their weighted sum, and the verifier's verdict."""
    scorer, verifier, batch = context.scorer, settings.verifier, Rollouts.read(rollouts)
    table = context.pinned.prompts(prompts)
    outputs = reward_inputs(batch, table)
    progress = trainer_state(context, context.steps_done(verifier.steps_per_round) - 1)
    # With a budget, the `label` stage asks the verifier about a few rollouts instead.
    known = None if verifier.has_budget else scorer.labels(verifier, outputs, progress)
    set_labels(batch, labels := known or [RewardValue(None)] * len(batch), verifier)
    for each in settings.rewards:
        if each.kind == "function" and environment_values(outputs, name := each.score_column):
            require_same_function(rollouts, name, settings.sources[name], each.kwargs)
    asked = RewardSources(context, settings, batch, outputs, known, progress, reward_model, scoring_models)
    columns = {reward.score_column: asked.values_of(reward) for reward in settings.rewards}
    errors = [error for name, values in columns.items() for error in report_errors(name, outputs, values)]
    if not any(values is labels for values in columns.values()):
        errors += report_errors(verifier.kind, outputs, labels)
    scores = score_rows(batch, settings.rewards, columns, MAX_REWARD if context.version > 2 else math.inf)
    context.draft.write_table("scores", scores, list(columns))
    if any(value.steps for values in columns.values() for value in values):
        rows = zip(scores, asked.steps, *columns.values(), strict=True)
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


def _may_round(artifact: Artifact, difference: Difference) -> bool:
    """Allow rounding in a model's own column, and in the total if it is the sum of the stored columns."""
    rewards = Settings.model_validate(artifact.manifest.settings).rewards
    if difference.column != "reward":
        return any(reward.is_learned and reward.score_column == difference.column for reward in rewards)
    return all(row["reward"] in (None, weighted_sum(rewards, row)) for row in artifact.rows("scores"))


SCORE = Stage(
    "score",
    run,
    settings,
    ("scorer", "reward_models"),
    version=3,
    locations=REWARD_LOCATIONS,
    may_round=_may_round,
)
