"""Give each rollout the verifier's verdict and a reward: the weighted sum of the reward sources."""

import math
from collections.abc import Iterator, Sequence

from ...storage import Artifact, Row
from ..algorithms.means import mean
from ..config import Function, LlmJudge, Reward, UnitTests
from ..core.log import log
from ..core.rollouts import Rollouts
from ..rewards.judges.questions import Grader
from ..rewards.outputs import RewardValue
from ..rewards.scorer import environment_values
from .common.conversations import require_same_function
from .common.judging import report_errors, reward_inputs, set_labels, trainer_state
from .common.reasoning_steps import ReasoningStep
from .common.reward_values import REWARD_LOCATIONS, RewardSources, Scoring, may_round_scores
from .common.scores import MAX_REWARD, learned_reward, score_rows, total_reward
from .common.stored_rewards import stored_model_scores, stored_values, write_logged
from .stage import Stage, StageContext, Summary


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


def _recall(context: StageContext, rollouts: Artifact) -> None:
    """Give the scorer the values that functions and judges gave while the curriculum sampled."""
    then = Scoring.model_validate(rollouts.manifest.settings["scoring"])
    for reward in then.rewards:
        if isinstance(reward, Function | LlmJudge | UnitTests):
            values = stored_values(rollouts, column := reward.score_column, [column])
            usable = {name: value for name, value in values.items() if not value.has_failed}
            context.scorer.recall(Grader(reward, then.sources.get(column)), usable)


def run(
    context: StageContext,
    settings: Scoring,
    *,
    rollouts: Artifact,
    prompts: Artifact,
    reward_model: Artifact | None = None,
    scoring_models: Artifact | None = None,
    previous: Artifact | None = None,
) -> Summary:
    """Write each reward source's value for each rollout, their weighted sum, and the verifier's verdict.

    `previous` is this stage's last artifact in the round. No model scores a text of those steps again.
    """
    model_scores = context.history.model_scores(previous)
    if "scores" in rollouts.table_names:
        _recall(context, rollouts)
        model_scores = {**model_scores, **stored_model_scores(rollouts, rollouts)}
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
    models = reward_model, scoring_models, model_scores
    asked = RewardSources(context, settings, batch, outputs, known, progress, *models)
    columns = asked.columns(settings.rewards)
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
    logged = write_logged(context.draft, batch.rollout_id, columns)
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


SCORE = Stage(
    "score",
    run,
    Scoring.of,
    ("scorer", "reward_models", "history"),
    version=4,
    locations=REWARD_LOCATIONS,
    may_round=may_round_scores,
    runs_in_background=lambda *_: True,
)
