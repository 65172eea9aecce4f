"""What a stage is: a slice of the config, and a function from artifacts to the contents of a new one."""

import inspect
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ...storage.address import Address
from ...storage.artifact import Artifact, Draft
from ...storage.errors import UserError
from ..config.root import Config, Section
from ..config.runtime import Runtime

if TYPE_CHECKING:
    from ..execution.resident import Resident

Summary = dict[str, Any]  # A few figures for the manifest, which progress bars and `status` read.
Inputs = dict[str, Artifact | list[Artifact]]


@dataclass(frozen=True)
class StageContext:
    """All that a stage is given, besides its settings and inputs."""

    address: Address
    seed: int
    draft: Draft
    resident: "Resident"
    runtime: Runtime


class NoSettings(Section):
    pass


@dataclass(frozen=True)
class Stage:
    name: str
    run: Callable[..., Summary]  # (work, settings, **inputs)
    settings: Callable[[Config], Section] = lambda _: NoSettings()
    # Goes up when the same inputs and settings would give another result. An audit still recomputes the
    # earlier versions, so `recompute.py` must learn how they differ.
    version: int = 1
    # Settings that only say where files are, as pydantic's `exclude`.
    locations: dict[str, Any] | None = None
    calls_functions: bool = False  # Whether it may run the user's code.

    def recorded_settings(self, artifact: Artifact) -> Section:
        kind: type[Section] = inspect.signature(self.run).parameters["settings"].annotation
        return kind.model_validate(artifact.manifest.settings)


def require_finite(values: Iterable[float], address: Address, section: str) -> None:
    if not all(map(math.isfinite, values)):
        raise UserError(
            f"{address} diverged: its numbers are no longer finite. "
            f"Start a run with a lower {section}.learning_rate."
        )
