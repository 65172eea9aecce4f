"""Sample a group of rollouts for each of the step's prompts, or take the replies that the data set gives."""

from typing import Literal

from ...storage import Artifact, Row, UserError
from ..algorithms.means import mean
from ..config import Config, Section
from ..core.prompts import Messages
from ..core.seeds import derive_seed
from ..data.columns import RowError, reply_of
from .common.sampling import GroupSettings, given_groups, length_summary, sample_groups, solution_of
from .stage import Stage, StageContext, Summary


class Settings(Section):
    """The settings of the `sample` stage."""

    groups: GroupSettings
    prompts_per_step: int
    steps_per_round: int
    order_seed: int
    data: Literal["live", "starting", "solutions"]
    takes_pairs: bool  # If so, it uses the columns `chosen` and `rejected` where the prompts have them.


def settings(config: Config) -> Settings:
    """Take this stage's settings from the config. Oversampling multiplies the prompts of a step."""
    algorithm = config.algorithm.resolved()
    return Settings(
        data=algorithm.recipe.data,
        takes_pairs=algorithm.recipe.takes_pairs,
        groups=GroupSettings.of(config),
        prompts_per_step=config.groups_per_step,
        steps_per_round=config.steps_per_round,
        order_seed=config.seed,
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


def _step_prompts(context: StageContext, settings: Settings, prompts: Artifact) -> list[Row]:
    """Return the step's prompts. Those that joined the run later come first, unless weights set the mix."""
    table, earlier, size = context.pinned.prompts(prompts), context.runtime.earlier, settings.prompts_per_step
    start = earlier.prompts + (context.steps_done(settings.steps_per_round) - 1 - earlier.steps) * size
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


def run(context: StageContext, settings: Settings, *, policy: Artifact, prompts: Artifact) -> Summary:
    """Choose the step's prompts by its position in the run, and write a group of rollouts for each."""
    table = context.pinned.prompts(prompts)
    rows = _step_prompts(context, settings, prompts)
    given = [_given(settings, row, table.columns(row)) for row in rows]
    if not any(given):
        batch = sample_groups(
            context, policy, table, rows, settings.groups, is_frozen=settings.data == "starting"
        )
    elif lacking := [row for row, texts in zip(rows, given, strict=True) if not texts or None in texts]:
        raise UserError(
            f"The prompt {lacking[0]['prompt'][:80]!r} lacks a reply to learn from. Add it, and start "
            "a new run."
        )
    else:
        batch = given_groups(context, rows, [[text or "" for text in texts] for texts in given])
    batch.write(context.draft, "rollouts")
    # The tokens are drawn from the policy, so the mean of their -log π estimates its entropy.
    entropy = mean(-value for values in batch.trained(batch.sampler_logprobs) for value in values)
    summary = {"engine": context.sampler.engine, "is_given": any(given), "entropy": entropy}
    return summary | length_summary(batch)


SAMPLE = Stage("sample", run, settings, needs=("sampler", "tools"), version=2, trims_memory=True)
