"""Jobs, and `walk`, which turns the plan into a series of them."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import cast

from ...storage import Address, Artifact
from ...storage.manifest import Link
from ..config import Config, ConfigHistory
from ..plan import Run, iterative_grpo
from ..stages.stage import Inputs, Stage


@dataclass(frozen=True)
class Job:
    """One stage at one address of the run, with its input artifacts."""

    stage: Stage
    address: Address
    inputs: Inputs

    @property
    def is_optional(self) -> bool:
        """Whether the plan can go on without its artifact."""
        return self.stage.is_optional or self.stage.is_due is not None or self.address.is_step_checkpoint

    def was_input_of(self, artifact: Artifact) -> bool:
        """Say whether an artifact was made from these inputs. An older version of a stage may take fewer."""
        stored, links = artifact.manifest.inputs, self.links()
        if artifact.manifest.stage_version < self.stage.version:
            links = {name: link for name, link in links.items() if name in stored}
        return stored == links

    def links(self) -> dict[str, Link]:
        """Return the links to the inputs, as a manifest stores them. A list's entries are `NAME.INDEX`."""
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
    """Ends `walk` early, without an error. The `visit` function raises it."""


Plan = Callable[[Run], None]  # It asks for stages in order.


def training(configs: ConfigHistory, rounds: int) -> Plan:
    """Return the plan that trains up to the end of round `rounds`."""
    return partial(iterative_grpo, configs, rounds)


def walk(plan: Plan, visit: Callable[[Job], object]) -> None:
    """Call `visit` on each job of a plan in order.

    `visit` returns the job's artifact, or a stand-in for it, which later jobs take as an input. For an
    optional job it may return None.
    """

    def run(
        stage: Stage, round: int, step: int | None = None, /, **given: Artifact | list[Artifact] | None
    ) -> Artifact:
        inputs = {name: value for name, value in given.items() if value is not None}
        return cast(Artifact, visit(Job(stage, Address(round, step, stage.name), inputs)))

    with suppress(StopWalk):
        plan(run)


def last_stage_of_round(config: Config) -> Stage:
    """Return the stage whose commit completes a round."""
    jobs: list[Job] = []
    walk(training(ConfigHistory.constant(config.model_copy(update={"steps_per_round": 1})), 1), jobs.append)
    return jobs[-1].stage
