"""A stage at an address with its inputs, and walking the plan as a series of those."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import cast

from ...storage import Address, Artifact
from ...storage.manifest import Link
from ..config import Config
from ..plan import iterative_grpo
from ..stages.stage import Inputs, Stage


@dataclass(frozen=True)
class Job:
    stage: Stage
    address: Address
    inputs: Inputs

    @property
    def is_optional(self) -> bool:
        """Whether no later stage takes its artifact as an input."""
        return self.stage.is_optional or self.address.is_step_checkpoint

    def links(self) -> dict[str, Link]:
        links: dict[str, Link] = {}
        for name, value in self.inputs.items():
            if isinstance(value, list):
                links |= {f"{name}.{index}": artifact.link for index, artifact in enumerate(value)}
            else:
                links[name] = value.link
        return links


# How a job that is not yet committed gets run: directly, as a Prefect task, under a progress bar.
RunJob = Callable[[Job], Artifact]
JobWrapper = Callable[[RunJob, Job], Artifact]  # It does something around one run of a job.


class StopWalk(Exception):
    """Raised by a visitor that has gone as far as it wants."""


def walk(config: Config, rounds: int, visit: Callable[[Job], Artifact | None]) -> None:
    """`visit` may answer None for an optional job."""

    def run(
        stage: Stage, round: int, step: int | None = None, /, **given: Artifact | list[Artifact] | None
    ) -> Artifact:
        inputs = {name: value for name, value in given.items() if value is not None}
        return cast(Artifact, visit(Job(stage, Address(round, step, stage.name), inputs)))

    with suppress(StopWalk):
        iterative_grpo(config, rounds, run)


def last_stage_of_round(config: Config) -> Stage:
    """Return the stage whose commit completes a round."""
    jobs: list[Job] = []
    walk(config.model_copy(update={"steps_per_round": 1}), 1, jobs.append)
    return jobs[-1].stage
