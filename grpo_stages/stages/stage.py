"""What a stage is: a part of the config, and a function that makes a new artifact from earlier ones."""

import inspect
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

from ...storage import Address, Artifact, Difference, Draft, UserError
from ..config import Config, Runtime, Section
from ..environments.protocols import Tools
from ..rewards.scorer import Scorer
from .pinned import PinnedInputs
from .protocols import History, Labelling, Policies, PolicySampler, RewardModels, WithModels

Summary = dict[str, Any]  # A few figures for the manifest, which progress bars and `status` read.
Inputs = dict[str, Artifact | list[Artifact]]


Service = Literal["sampler", "policies", "reward_models", "scorer", "labelling", "history", "tools"]


@dataclass
class StageContext:
    """All that a stage is given, besides its settings and inputs."""

    address: Address
    seed: int
    draft: Draft  # The folder to write tables and files into.
    runtime: Runtime
    pinned: PinnedInputs
    version: int  # The stage's own, or an earlier one if an audit is recomputing an old artifact.
    # A stage that may run in the background must do all its work with models through this function.
    with_models: WithModels = lambda work: work()
    # Each of these is there only if the stage lists it in `needs`.
    sampler: PolicySampler = field(init=False, repr=False)
    policies: Policies = field(init=False, repr=False)
    reward_models: RewardModels = field(init=False, repr=False)
    scorer: Scorer = field(init=False, repr=False)  # The answer checker, functions and judges.
    labelling: Labelling = field(init=False, repr=False)
    history: History = field(init=False, repr=False)
    tools: Tools = field(init=False, repr=False)

    def steps_done(self, steps_per_round: int) -> int:
        """Return how many steps of the whole run are complete once this stage's step, or round, is."""
        return self.runtime.earlier.steps_done(self.address, steps_per_round)


class NoSettings(Section):
    """The settings of a stage that has none."""


@dataclass(frozen=True)
class Stage:
    """A stage, as the executor and the audit need to know it. `storage/catalog.py` lists its tables."""

    name: str
    run: Callable[..., Summary]  # It takes (context, settings, **inputs), and writes into `context.draft`.
    settings: Callable[[Config], Section] = lambda _: NoSettings()
    needs: tuple[Service, ...] = ()
    # Increase it when the same inputs and settings would give another result. An audit still recomputes the
    # earlier versions, so `operations/recompute.py` must learn how they differ.
    version: int = 1
    # The settings that only say where files are, in the form of pydantic's `exclude`.
    locations: dict[str, Any] | None = None
    is_optional: bool = False  # No later stage takes it as an input.
    # For a stage that most rounds lack: says whether it has work to do at an address.
    is_due: Callable[[Labelling, Address], bool] | None = None
    can_be_recomputed: bool = True  # If not, an audit takes its result as stored.
    # Says whether a model's rounding on other hardware could explain a difference in its result.
    may_round: Callable[[Artifact, Difference], bool] = lambda *_: False
    files_of_answers: tuple[str, ...] = ()  # They depend on how answers are read, and not only on verdicts.
    trims_memory: bool = False  # Free memory is released first, as its tensors have new shapes.
    # Says whether the plan may go on while it runs. See `StageContext.with_models`.
    runs_in_background: Callable[[Address, Runtime], bool] = lambda *_: False
    keeps_sampler: bool = False  # In the background it goes on sampling, so others must wait for the sampler.

    def recorded_settings(self, artifact: Artifact) -> Section:
        """Return the settings that one of this stage's artifacts was made with."""
        kind: type[Section] = inspect.signature(self.run).parameters["settings"].annotation
        return kind.model_validate(artifact.manifest.settings)


def require_finite(values: Iterable[float], address: Address, section: str) -> None:
    """Raise a `UserError` if a value is NaN or infinite. It advises a lower learning rate in `section`."""
    if not all(map(math.isfinite, values)):
        raise UserError(
            f"{address} diverged: its numbers are no longer finite. "
            f"Start a run with a lower {section}.learning_rate."
        )
