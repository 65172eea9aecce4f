"""The config of each round of a run whose settings have changed between rounds."""

from collections.abc import Sequence
from typing import Self

from ...storage import RunFolder
from ...storage.record import Phase, Renewal
from .loading import phase_config
from .root import Config
from .runtime import EarlierRounds


class ConfigHistory:
    """A run's phases, each with its checked config."""

    def __init__(self, phases: Sequence[tuple[Phase, Config]]) -> None:
        self._phases = list(phases)

    @classmethod
    def of(cls, folder: RunFolder, phases: Sequence[Phase] | None = None) -> Self:
        """Load the run's own phases, or else these."""
        return cls([(phase, phase_config(folder, phase)) for phase in phases or folder.record().phases])

    @classmethod
    def constant(cls, config: Config) -> Self:
        """Return the history of a run that has one config for all its rounds."""
        return cls([(Phase(config={}, round_ends_with=""), config)])

    def _of_round(self, round: int) -> tuple[Phase, Config]:
        return next(each for each in reversed(self._phases) if each[0].first_round <= round)

    def at(self, round: int) -> Config:
        """Return the config of a round."""
        return self._of_round(round)[1]

    def renewals(self, round: int) -> list[Renewal]:
        """Return what must be made again at the start of a round, because its settings are new."""
        phase, _ = self._of_round(round)
        return phase.renews if phase.first_round == round else []

    def before(self, round: int) -> EarlierRounds:
        """Add up the rounds before the phase that this round belongs to."""
        first = self._of_round(round)[0].first_round
        configs = list(map(self.at, range(1, first)))
        return EarlierRounds(
            next_round=first,
            steps=sum(each.steps_per_round for each in configs),
            prompts=sum(each.steps_per_round * each.groups_per_step for each in configs),
            budgeted_rollouts=sum(e.steps_per_round * e.rollouts_per_step for e in configs if e.labels),
        )
