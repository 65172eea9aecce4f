"""Sampling a step's batch with a curriculum, which scores a group's first rollouts before it takes more."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import count, islice
from random import Random

from ....storage import Artifact, Row
from ...algorithms.selection import has_signal
from ...algorithms.streaks import Streak
from ...config import Curriculum
from ...core.rollouts import Rollouts
from ...core.seeds import derive_seed
from ...data.prompt_table import PromptTable
from ...rewards.outputs import RewardValue
from ..stage import StageContext, Summary
from .judging import report_errors, reward_inputs, trainer_state
from .reward_values import RewardSources, Scoring
from .sampling import GroupSettings, blank_groups, sample_batch
from .scores import score_rows
from .stored_rewards import write_logged


def prompts_due(
    prompt_at: Callable[[int], Row],
    start: int,
    streaks: Mapping[str, Streak],
    curriculum: Curriculum,
    seed: int,
) -> Iterator[tuple[int, Row]]:
    """Yield the places and prompts of the run's order from `start` on, without most of the resting ones."""
    for place in count(start):
        row = prompt_at(place)
        is_resting = streaks.get(row["prompt_id"], Streak()).groups >= curriculum.patience
        if not is_resting or Random(derive_seed(seed, "retry", place)).random() < curriculum.retry:
            yield place, row


@dataclass
class Screening:
    """Samples the first rollouts of new groups, in waves, and completes the groups that have a signal."""

    context: StageContext
    curriculum: Curriculum
    groups: GroupSettings
    scoring: Scoring
    table: PromptTable
    policy: Artifact
    reward_model: Artifact | None
    scoring_models: Artifact | None
    _columns: dict[str, list[RewardValue]] = field(default_factory=dict)

    def _rewards(self, batch: Rollouts) -> list[float | None]:
        context, scoring, outputs = self.context, self.scoring, reward_inputs(batch, self.table)
        progress = trainer_state(context, context.steps_done(scoring.verifier.steps_per_round) - 1)
        models = self.reward_model, self.scoring_models
        columns = RewardSources(context, scoring, batch, outputs, None, progress, *models).columns(
            scoring.rewards
        )
        for name, values in columns.items():
            self._columns.setdefault(name, []).extend(values)
        return [row["reward"] for row in score_rows(batch, scoring.rewards, columns)]

    def _write_scores(self, batch: Rollouts) -> None:
        """Store the rewards that were asked for here, from which the `score` stage takes them."""
        draft, columns, outputs = self.context.draft, self._columns, reward_inputs(batch, self.table)
        draft.write_table("scores", score_rows(batch, self.scoring.rewards, columns), list(columns))
        errors = [error for name, values in columns.items() for error in report_errors(name, outputs, values)]
        draft.write_table("errors", errors)
        write_logged(draft, batch.rollout_id, columns)

    def _sample(self, blanks: list[Rollouts]) -> Rollouts:
        return sample_batch(self.context, self.policy, self.table, Rollouts.concat(blanks), self.groups)

    def fill(self, due: Iterator[tuple[int, Row]], wanted: int, rate: float) -> tuple[Rollouts, Summary]:
        """Return all that was sampled to get `wanted` groups with a signal, and figures for the next step.

        `rate` is the share of groups that is expected to have a signal. It sets the size of each wave.
        """
        size, limit = self.groups.group_size, math.floor(wanted * self.curriculum.max_factor)
        first = self.curriculum.first_rollouts or size
        blanks: list[Rollouts] = []
        begun: list[Rollouts] = []
        useful: list[Rollouts] = []
        while len(useful) < wanted and len(blanks) < limit:
            wave = list(islice(due, min(round((wanted - len(useful)) / rate), limit - len(blanks))))
            new = blank_groups(self.context, [row for _, row in wave], [size] * len(wave), "g", len(blanks))
            blanks += (groups := new.groups())
            begun.append(batch := self._sample([group.take(range(first)) for group in groups]))
            batch.reward = self._rewards(batch)
            pairs = zip(groups, batch.groups(), strict=True)
            useful += [group for group, own in pairs if has_signal(own.reward, self.curriculum.tolerance)]
        self._write_scores(Rollouts.concat(begun))
        rest = [self._sample([group.take(range(first, size)) for group in useful])] if useful else []
        summary = {
            "next_place": wave[-1][0] + 1,
            "groups": len(blanks),
            "expected_signal": max((rate + len(useful) / len(blanks)) / 2, 1 / self.curriculum.max_factor),
        }
        return Rollouts.concat(Rollouts.concat([*begun, *filter(None, rest)]).groups()), summary
