"""The reward-hacking warning: the learned reward is rising while the true score falls or stands still."""

import threading
from collections.abc import Sequence
from statistics import fmean

from ...storage import Address, Artifact, Event, GrpoFlowError, Row, RunFolder
from ...storage.chosen_labels import chosen_labels
from ..algorithms.hacking_signs import MIN_STEPS, Sign, Step, hacking_sign
from ..config import RewardHacking
from ..core.log import log
from ..core.rollouts import Rollouts
from ..execution.job import Job, RunJob
from ..stages.common.reward_values import Scoring
from ..stages.common.scores import learned_reward

SHOWN_ROLLOUTS = 8
SHOWN_CHARACTERS = 2000


def _rollouts(folder: RunFolder, scores: Artifact) -> Rollouts:
    """Read the rollouts that have a learned reward, which becomes their `score`, with any labels."""
    settings = Scoring.model_validate(scores.manifest.settings)
    texts = Rollouts.read(
        folder.input_of(scores, "rollouts"), columns=["rollout_id", "group_id", "completion"]
    )
    batch = texts.join(scores, "scores", ["correct", "label", "reward"])
    batch.score = [learned_reward(settings.rewards, row) for row in scores.rows("scores")]
    batch.is_random = [True] * len(batch)
    if settings.verifier.has_budget:
        chosen = chosen_labels(folder, scores.address)
        rows = [chosen.get(rollout_id, {}) for rollout_id in batch.rollout_id]
        batch.label, batch.correct = [row.get("label") for row in rows], [row.get("correct") for row in rows]
        batch.is_random = [row.get("is_random", False) for row in rows]
    return batch.where(value is not None for value in batch.score)


def read_step(folder: RunFolder, scores: Artifact) -> Step:
    """Return a step's learned rewards, and those of its labels that can show a trend."""
    rewards, model = scores.manifest.settings["rewards"], scores.manifest.inputs.get("reward_model")
    uses_model = model is not None and any(reward["kind"] == "reward_model" for reward in rewards)
    batch = _rollouts(folder, scores)
    # A judge that only ranks gives no `correct`, and its labels say nothing about the trend.
    fair = batch.where(a and b is not None for a, b in zip(batch.is_random, batch.correct, strict=True))
    return Step(
        repr(uses_model and model),
        [[value or 0.0 for value in group.score] for group in batch.groups()],
        [[value or 0.0 for value in group.label] for group in fair.groups()],
    )


def _responsible(folder: RunFolder, scores: Sequence[Artifact]) -> list[Row]:
    """Return the last steps' wrong rollouts that have the highest learned reward, each text once."""
    wrong, steps = Rollouts(), 0
    for step in reversed(scores):
        batch = _rollouts(folder, step)
        wrong, steps = (
            Rollouts.concat([batch.where(each is False for each in batch.correct), wrong]),
            steps + 1,
        )
        if steps >= MIN_STEPS and len(wrong) >= SHOWN_ROLLOUTS:
            break
    values = [value or 0.0 for value in wrong.score]
    distinct = {wrong.completion[index]: index for index in sorted(range(len(wrong)), key=values.__getitem__)}
    return [
        {
            "rollout_id": wrong.rollout_id[index],
            "learned_reward": values[index],
            "reward": wrong.reward[index],
            "completion": wrong.completion[index][:SHOWN_CHARACTERS],
        }
        for index in sorted(distinct.values(), key=lambda index: -values[index])[:SHOWN_ROLLOUTS]
    ]


def _message(scores: Sequence[Artifact], steps: Sequence[Step], sign: Sign, drift: Artifact | None) -> str:
    groups = [group for step in steps for group in step.true]
    is_accuracy = all(label in (0, 1) for group in groups for label in group)
    name, form = ("the verifier's accuracy", ".0%") if is_accuracy else ("the judge's mean grade", ".3g")
    means, third = list(map(fmean, groups)), len(groups) // 3
    if sign.kind == "falls":
        change = f"fell from {fmean(means[:third]):{form}} to {fmean(means[-third:]):{form}}"
        change += f" ({-sign.true.strength:.1f} standard errors)"
    else:
        change = f"stood still at {fmean(means):{form}}"
    span = " to ".join(str(each.address).removesuffix("/score") for each in (scores[0], scores[-1]))
    moved = f" The KL from the starting policy is {drift.summary['kl_from_start']:.1f} nats." if drift else ""
    return (
        f"Possible reward hacking from {span}: the learned reward rose ({sign.learned.strength:.1f} standard "
        f"errors) while {name} {change}.{moved}"
    )


def graders_of(scores: Artifact) -> object:
    """Return a step's rewards and its judge. Steps that differ in those cannot show a trend."""
    settings = scores.manifest.settings
    judge = settings["verifier"]["judge"] or {}
    return settings["rewards"], [judge.get(key) for key in ("kind", "path", "model", "rubric")]


class HackingWatch:
    """Checks for reward hacking as the run goes.

    It reads only stored scores and labels, so a resumed run sees the same as one that was never interrupted.
    """

    def __init__(self, folder: RunFolder, settings: RewardHacking) -> None:
        self._folder = folder
        self._settings = settings
        self._scores: list[Artifact] = []  # The latest steps.
        self._steps: dict[str, Step] = {}  # By the id of their scores.
        self._is_new = True
        self._lock = threading.Lock()  # Labels arrive in the background.

    def _window(self, address: Address) -> list[Artifact]:
        newest = self._folder.require(address._replace(stage="score"))
        if newest.summary["learned_reward"] is None:
            return []
        size = self._settings.window_steps
        if not self._scores or self._scores[-1].address.position != (address.round, (address.step or 0) - 1):
            earlier = [each for each in self._folder.addresses("score") if each.order < newest.address.order]
            self._scores = list(map(self._folder.require, earlier[-size:]))
        self._scores = [*self._scores, newest][-size:]
        self._steps = {
            each.id: self._steps.get(each.id) or read_step(self._folder, each) for each in self._scores
        }
        return [each for each in self._scores if graders_of(each) == graders_of(newest)]

    def _look(self, address: Address) -> None:
        scores = self._window(address)
        steps = [self._steps[each.id] for each in scores]
        if (sign := hacking_sign(steps, self._settings.threshold)) is None:
            return
        message = _message(scores, steps, sign, self._folder.find(address._replace(stage="drift")))
        warned = {
            event.details["round"] for event in self._folder.record().events if event.kind == "reward_hacking"
        }
        round, step, _ = address
        if round not in warned:
            rollouts = _responsible(self._folder, scores)
            details = {"round": round, "step": step, "message": message, "rollouts": rollouts}
            self._folder.amend_record(Event(kind="reward_hacking", details=details))
            shown = "".join(f"\n  {row['rollout_id']}: {row['completion'][:100]!r}" for row in rollouts[:3])
            log.warning("%s Wrong rollouts with the highest learned reward:%s", message, shown)
        if self._settings.action == "stop":
            raise GrpoFlowError(
                f"Stopped at {address}. {message} `grpo-flow report` shows the rollouts. "
                "Fork from before that with other rewards, or resume with reward_hacking.action=warn."
            )

    def _before_update(self, address: Address) -> None:
        """Check the update's step. With a budget that waits for its labels, however long they take."""
        scores = self._folder.require(address._replace(stage="score"))
        if not scores.manifest.settings["verifier"].get("has_budget"):
            self._look(address)
        elif self._is_new:  # A run that was stopped after its last labels must not simply go on.
            for labels in [each for each in self._folder.addresses("label") if each.step][-1:]:
                self._look(labels)
        self._is_new = False

    def wrap(self, perform: RunJob, job: Job) -> Artifact:
        """Perform the job, with the check before an update or after new labels. It may stop the run."""
        if job.address.facts.is_update and self._settings.action != "ignore":
            with self._lock:
                self._before_update(job.address)
        artifact = perform(job)
        if job.stage.name == "label" and job.address.step and self._settings.action != "ignore":
            with self._lock:
                for link in artifact.manifest.inputs.values():  # Its steps now have labels to be read.
                    self._steps.pop(link.id, None)
                self._look(job.address)
        return artifact
