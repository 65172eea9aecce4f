"""Sample a group of rollouts for each of the step's prompts, or take the replies that the data set gives."""

from dataclasses import replace
from typing import Literal

from ...storage import Artifact, Row, UserError
from ..algorithms.means import mean
from ..config import Config, Curriculum, Section, added
from ..core.prompts import Messages
from ..core.rollouts import Rollouts
from ..core.seeds import derive_seed
from ..data.columns import RowError, reply_of
from .common.reward_values import REWARD_LOCATIONS, Scoring, may_round_scores
from .common.sampling import GroupSettings, given_groups, length_summary, sample_groups, solution_of
from .common.screening import Screening, prompts_due
from .stage import Stage, StageContext, Summary


class Settings(Section):
    """The settings of the `sample` stage."""

    groups: GroupSettings
    prompts_per_step: int
    steps_per_round: int
    order_seed: int
    data: Literal["live", "starting", "solutions"]
    takes_pairs: bool  # If so, it uses the columns `chosen` and `rejected` where the prompts have them.
    curriculum: Curriculum | None = added(None)
    scoring: Scoring | None = added(None)  # Only a curriculum needs rewards here.


def settings(config: Config) -> Settings:
    """Take this stage's settings from the config. Oversampling multiplies the prompts of a step."""
    algorithm, curriculum = config.algorithm.resolved(), config.curriculum
    return Settings(
        data=algorithm.recipe.data,
        takes_pairs=algorithm.recipe.takes_pairs,
        groups=GroupSettings.of(config),
        prompts_per_step=config.groups_per_step,
        steps_per_round=config.steps_per_round,
        order_seed=config.seed,
        curriculum=curriculum and curriculum.model_copy(update={"first_rollouts": config.first_rollouts}),
        scoring=curriculum and Scoring.of(config),
    )


def _given(settings: Settings, row: Row, columns: Row) -> list[str | Messages | None]:
    """Return the data set's replies that the method learns from, or an empty list if it must sample."""
    if settings.data == "solutions":
        return [solution_of(row)]
    has_pair = settings.takes_pairs and "chosen" in columns and "rejected" in columns
    try:
        return [reply_of(columns["chosen"]), reply_of(columns["rejected"])] if has_pair else []
    except RowError as error:
        raise UserError(
            f"The pair of the prompt {row['prompt'][:80]!r} {error}, and start a new run."
        ) from error


def _first_place(context: StageContext, settings: Settings) -> int:
    """Return how many prompts the earlier steps have taken, if each took `prompts_per_step`."""
    earlier, steps = context.runtime.earlier, context.steps_done(settings.steps_per_round) - 1
    return earlier.prompts + (steps - earlier.steps) * settings.prompts_per_step


def _prompts_from(
    context: StageContext, settings: Settings, prompts: Artifact, start: int, size: int
) -> list[Row]:
    """Return a part of the run's order. Prompts that joined later come first, unless weights set the mix."""
    table = context.pinned.prompts(prompts)
    if "unseen" not in prompts.table_names:
        return table.batch(size, start, settings.order_seed)
    start, seed = (
        start - prompts.summary["first_place"],
        derive_seed(settings.order_seed, str(prompts.address)),
    )
    unseen = prompts.table("unseen")["prompt_id"][: 0 if table.is_weighted else None]
    first = unseen[start : start + size].to_pylist()
    rows = table.by_id(first)
    return [
        *(rows[each] for each in first),
        *table.batch(size - len(first), max(0, start - len(unseen)), seed),
    ]


def _plain_batch(context: StageContext, settings: Settings, policy: Artifact, prompts: Artifact) -> Rollouts:
    table, start = context.pinned.prompts(prompts), _first_place(context, settings)
    rows = _prompts_from(context, settings, prompts, start, settings.prompts_per_step)
    given = [_given(settings, row, table.columns(row)) for row in rows]
    if not any(given):
        is_frozen = settings.data == "starting"
        return sample_groups(context, policy, table, rows, settings.groups, is_frozen=is_frozen)
    if lacking := [row for row, texts in zip(rows, given, strict=True) if not texts or None in texts]:
        raise UserError(
            f"The prompt {lacking[0]['prompt'][:80]!r} lacks a reply to learn from. "
            "Add it, and start a new run."
        )
    return given_groups(context, rows, [[text or "" for text in texts] for texts in given])


def run(
    context: StageContext,
    settings: Settings,
    *,
    policy: Artifact,
    prompts: Artifact,
    previous: Artifact | None = None,
    curriculum: Artifact | None = None,
    reward_model: Artifact | None = None,
    scoring_models: Artifact | None = None,
) -> Summary:
    """Choose the step's prompts, and write a group of rollouts for each.

    Only a curriculum has the last four inputs. It goes on in the order of prompts where `previous` stopped.
    """
    if settings.curriculum and settings.scoring:
        before = previous.summary if previous else {}
        due = prompts_due(
            lambda place: _prompts_from(context, settings, prompts, place, 1)[0],
            before.get("next_place", _first_place(context, settings)),
            context.history.streaks(curriculum),
            settings.curriculum,
            settings.order_seed,
        )
        table, models = context.pinned.prompts(prompts), (policy, reward_model, scoring_models)
        screening = Screening(context, settings.curriculum, settings.groups, settings.scoring, table, *models)
        batch, summary = screening.fill(due, settings.prompts_per_step, before.get("expected_signal", 1.0))
    else:
        batch, summary = _plain_batch(context, settings, policy, prompts), {}
    batch.write(context.draft, "rollouts")
    # The tokens are drawn from the policy, so the mean of their -log π estimates its entropy.
    entropy = mean(-value for values in batch.trained(batch.sampler_logprobs) for value in values)
    is_given = batch.sampler_logprobs[0] is None
    summary |= {"engine": context.sampler.engine, "is_given": is_given, "entropy": entropy}
    return summary | length_summary(batch)


SAMPLE = Stage(
    "sample",
    run,
    settings,
    ("sampler", "tools"),
    version=2,
    locations={"scoring": REWARD_LOCATIONS},
    may_round=lambda artifact, difference: (
        difference.file == "scores.parquet" and may_round_scores(artifact, difference)
    ),
    trims_memory=True,
    runs_in_background=lambda _, runtime: runtime.samples_while_training,
    keeps_sampler=True,
)
SAMPLE_WITH_CURRICULUM = replace(SAMPLE, needs=(*SAMPLE.needs, "scorer", "reward_models", "history"))
