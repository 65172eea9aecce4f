"""The reward-hacking warning: the learned reward is rising while the verifier's accuracy falls."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from ...storage import Artifact, Event, GrpoFlowError, Row, RunFolder
from ..algorithms.means import mean
from ..algorithms.trend import trend
from ..config import RewardHacking
from ..core.log import log
from ..core.rollouts import Rollouts
from ..execution.job import Job, RunJob
from ..stages import score
from ..stages.common.scores import learned_reward

MIN_STEPS = 3
SHOWN_ROLLOUTS = 8
SHOWN_CHARACTERS = 2000


class Step(NamedTuple):
    """One training step's scores, as the reward-hacking check uses them."""

    scores: Artifact
    scale: str  # It names the rewards and the reward model. Only steps with the same scale can be compared.
    # Each group's mean learned reward and accuracy. Means are used, as its rollouts are not independent.
    groups: list[tuple[float, float]]


def _rollouts(folder: RunFolder, scores: Artifact) -> Rollouts:
    """Read the rollouts that have both a learned reward, which becomes their `score`, and a verdict."""
    rewards = score.Settings.model_validate(scores.manifest.settings).rewards
    texts = Rollouts.read(
        folder.input_of(scores, "rollouts"), columns=["rollout_id", "group_id", "completion"]
    )
    batch = texts.join(scores, "scores", ["correct", "reward"])
    batch.score = [learned_reward(rewards, row) for row in scores.rows("scores")]
    return batch.where(None not in pair for pair in zip(batch.score, batch.correct, strict=True))


def _read_step(folder: RunFolder, scores: Artifact) -> Step:
    rewards, model = scores.manifest.settings["rewards"], scores.manifest.inputs.get("reward_model")
    uses_model = model is not None and any(reward["kind"] == "reward_model" for reward in rewards)
    groups = [
        (mean(each.score) or 0.0, mean(each.correct) or 0.0) for each in _rollouts(folder, scores).groups()
    ]
    return Step(scores, repr([rewards, uses_model and model]), groups)


def trends(steps: Sequence[Step]) -> tuple[float, float]:
    """Return the trends of the learned reward and of accuracy over these steps, in standard errors."""
    learned: dict[str, list[tuple[float, float]]] = defaultdict(list)
    for time, step in enumerate(steps):
        learned[step.scale] += [(time, reward) for reward, _ in step.groups]
    accuracy = [(time, share) for time, step in enumerate(steps) for _, share in step.groups]
    return trend(list(learned.values())), trend([accuracy])


def _responsible(folder: RunFolder, steps: Sequence[Step]) -> list[Row]:
    """Return the last steps' wrong rollouts that have the highest learned reward, each text once."""
    batch = Rollouts.concat([_rollouts(folder, step.scores) for step in steps[-MIN_STEPS:]])
    wrong = batch.where(not correct for correct in batch.correct)
    scores = [score or 0.0 for score in wrong.score]
    distinct = {wrong.completion[index]: index for index in sorted(range(len(wrong)), key=scores.__getitem__)}
    return [
        {
            "rollout_id": wrong.rollout_id[index],
            "learned_reward": scores[index],
            "reward": wrong.reward[index],
            "completion": wrong.completion[index][:SHOWN_CHARACTERS],
        }
        for index in sorted(distinct.values(), key=lambda index: -scores[index])[:SHOWN_ROLLOUTS]
    ]


def _message(steps: Sequence[Step], rising: float, falling: float) -> str:
    first, last = (mean(share for _, share in step.groups) for step in (steps[0], steps[-1]))
    span = " to ".join(str(step.scores.address).removesuffix("/score") for step in (steps[0], steps[-1]))
    return (
        f"Possible reward hacking from {span}: the learned reward rose ({rising:.1f} standard errors) while "
        f"the verifier's accuracy fell from {first:.0%} to {last:.0%} ({-falling:.1f} standard errors)."
    )


class HackingWatch:
    """Checks for reward hacking before each update.

    It reads only stored scores, so a resumed run sees the same as a run that was never interrupted.
    """

    def __init__(self, folder: RunFolder, settings: RewardHacking) -> None:
        self._folder = folder
        self._settings = settings
        self._steps: list[Step] | None = None

    def _window(self, job: Job) -> list[Step]:
        newest = self._folder.require(job.address._replace(stage="score"))
        if newest.summary["learned_reward"] is None:
            return []
        if self._steps is None or self._steps[-1].scores.address.order >= newest.address.order:
            earlier = [
                address for address in self._folder.addresses("score") if address.order < newest.address.order
            ]
            self._steps = [
                _read_step(self._folder, self._folder.require(address))
                for address in earlier[-self._settings.window_steps :]
            ]
        self._steps = [*self._steps, _read_step(self._folder, newest)][-self._settings.window_steps :]
        rewards = newest.manifest.settings["rewards"]  # A fork with other rewards ignores the older steps.
        alike = (step for step in self._steps if step.scores.manifest.settings["rewards"] == rewards)
        return [step for step in alike if step.groups]

    def _look(self, job: Job) -> None:
        steps = self._window(job)
        rising, falling = trends(steps)
        if len(steps) < MIN_STEPS or min(rising, -falling) < self._settings.threshold:
            return
        message = _message(steps, rising, falling)
        warned = {
            event.details["round"] for event in self._folder.record().events if event.kind == "reward_hacking"
        }
        round, step, _ = job.address
        if round not in warned:
            rollouts = _responsible(self._folder, steps)
            details = {"round": round, "step": step, "message": message, "rollouts": rollouts}
            self._folder.amend_record(Event(kind="reward_hacking", details=details))
            shown = "".join(f"\n  {row['rollout_id']}: {row['completion'][:100]!r}" for row in rollouts[:3])
            log.warning("%s Wrong rollouts with the highest learned reward:%s", message, shown)
        if self._settings.action == "stop":
            raise GrpoFlowError(
                f"Stopped before {job.address}. {message} `grpo-flow report` shows the rollouts. "
                "Fork from before that with other rewards, or resume with reward_hacking.action=warn."
            )

    def wrap(self, perform: RunJob, job: Job) -> Artifact:
        """Perform the job. If it is an update, first run the check, which may warn or stop the run."""
        if job.address.facts.is_update and self._settings.action != "ignore":
            self._look(job)
        return perform(job)
