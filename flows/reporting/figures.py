"""The figures of one run that its charts are drawn from."""

import math
from dataclasses import dataclass
from functools import cache
from typing import Self

from ...grpo_stages.config.recipes import RECIPES
from ...storage import Artifact, Row, RunFolder, RunRecord
from ...storage.metrics import step_rows
from ...storage.status import changes_by_round, hacking_warnings

# These describe the policy only if the policy sampled the step's rollouts.
_OF_THE_SAMPLER = (
    *("reward", "learned_reward", "accuracy", "true_score", "source/", "logged/"),
    *("entropy", "mean_length", "truncated", "kl"),
)


@dataclass(frozen=True)
class Figures:
    """A run's artifacts, and a row of figures for each step that it has sampled."""

    name: str
    folder: RunFolder
    record: RunRecord
    artifacts: list[Artifact]
    steps: list[Row]
    warnings: list[Row]  # Of reward hacking.

    @classmethod
    def of(cls, folder: RunFolder, name: str, last_round: float = math.inf) -> Self:
        """Read a run's manifests, up to and including `last_round`."""
        artifacts = [each for each in folder.artifacts() if each.address.round <= last_round]
        record = folder.record()
        steps = step_rows(artifacts, record, unfinished=True)
        samples = {each.address.position: each for each in artifacts if each.address.stage == "sample"}
        records = cache(RunFolder.record)
        for row in steps:
            sample = samples[row["round"], row["step"]]  # A fork may have another method than made this step.
            config = records(folder.owner_of(sample.address)).phase_of(row["round"]).config
            recipe = RECIPES[config["algorithm"]["name"]]
            row["is_on_policy"] = recipe.is_on_policy
            row["learns_from_reward"] = not (recipe.needs_verdicts or sample.summary["is_given"])
            if not row["is_on_policy"]:
                row |= dict.fromkeys(key for key in row if key.startswith(_OF_THE_SAMPLER))
        warnings = [each for each in hacking_warnings(folder) if each["round"] <= last_round]
        return cls(name, folder, record, artifacts, steps, warnings)

    def of_stage(self, stage: str) -> list[Artifact]:
        """Return a stage's artifacts, in the order of the run."""
        return [each for each in self.artifacts if each.address.stage == stage]

    def scores_where(self, flag: str) -> list[Artifact]:
        """Return the `score` artifacts of the steps whose rows have this flag."""
        steps = {row["global_step"] for row in self.steps if row[flag]}
        return [each for each in self.of_stage("score") if self.step_of(each) in steps]

    def step_of(self, artifact: Artifact) -> int:
        """Return the number, in the whole run, of an artifact's step or of the last step before it."""
        return self.record.steps_done(artifact.address)

    @property
    def warned_steps(self) -> list[int]:
        """The steps at which reward hacking was reported."""
        return [self.record.steps_in(each["round"] - 1) + each["step"] for each in self.warnings]

    def marks(self) -> list[Row]:
        """Return what to mark on an axis of steps: each round's start, changes, warnings and a fork point."""
        starts = {row["round"]: row["global_step"] - row["step"] for row in self.steps}
        changed = changes_by_round(self.record)
        marks = [
            {"kind": "change" if round in changed else "round", "x": start, "text": f"round {round}"}
            for round, start in starts.items()
        ]
        marks += [{"kind": "warning", "x": step, "text": "hacking?"} for step in self.warned_steps]
        if origin := self.folder.inheritance:
            shared = self.record.steps_done(origin.at) - bool(origin.at.step)
            marks.append({"kind": "fork", "x": shared, "text": "rerun" if self.record.is_rerun else "fork"})
        return marks
