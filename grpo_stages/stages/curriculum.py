"""Note which of a step's prompts gave no signal, so that later steps can let them rest."""

from ...storage import Artifact
from ..algorithms.streaks import Streak
from ..config import Config, Section
from ..core.rollouts import Rollouts
from .stage import Stage, StageContext, Summary


class Settings(Section):
    """The settings of the `curriculum` stage."""

    patience: int
    tolerance: float


def settings(config: Config) -> Settings:
    """Take this stage's settings from a config that has a `curriculum`."""
    return Settings.pick(config.curriculum)


def stored_streaks(curriculum: Artifact) -> dict[str, Streak]:
    """Return the streaks of one step's prompts, by their ids."""
    return {row["prompt_id"]: Streak(row["groups"], row["reward"]) for row in curriculum.rows("streaks")}


def run(
    context: StageContext,
    settings: Settings,
    *,
    rollouts: Artifact,
    scores: Artifact,
    previous: Artifact | None = None,
) -> Summary:
    """Write the new streak of each of the step's prompts. Those of all other prompts are in `previous`."""
    batch = Rollouts.read(rollouts, columns=["rollout_id", "group_id", "prompt_id"])
    before, streaks = context.history.streaks(previous), dict[str, Streak]()
    for group in batch.join(scores, "scores", ["reward"]).groups():
        streak = streaks.get(prompt_id := group.prompt_id[0]) or before.get(prompt_id, Streak())
        streaks[prompt_id] = streak.after(group.reward, settings.tolerance)
    context.draft.write_table(
        "streaks", [{"prompt_id": key, **own._asdict()} for key, own in streaks.items()]
    )
    return {
        "resting_prompts": sum(each.groups >= settings.patience for each in {**before, **streaks}.values())
    }


CURRICULUM = Stage("curriculum", run, settings, ("history",), is_optional=True)
