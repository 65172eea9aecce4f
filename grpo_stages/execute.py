"""Running one stage: skip it if it is committed, otherwise run it and commit."""

import logging
import platform
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from typing import cast

from grpo_flow.grpo_stages.config import Config, Runtime
from grpo_flow.grpo_stages.plan import iterative_grpo
from grpo_flow.grpo_stages.resident import Resident
from grpo_flow.grpo_stages.rewards.function_source import functions_of, source_id
from grpo_flow.grpo_stages.seeds import derive_seed
from grpo_flow.grpo_stages.stage import Inputs, NotReproducibleError, Stage, UnusableArtifactError, Work
from grpo_flow.grpo_stages.stages.update import replay
from grpo_flow.storage.address import Address
from grpo_flow.storage.artifact import Artifact
from grpo_flow.storage.errors import DamagedRunError, GrpoFlowError, first_line
from grpo_flow.storage.files import hash_value
from grpo_flow.storage.manifest import Event, Link, Manifest, now
from grpo_flow.storage.run_folder import RunFolder

log = logging.getLogger("grpo_flow")


@cache
def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in (
        "grpo-flow",
        "torch",
        "transformers",
        "tokenizers",
        "numpy",
        "pyarrow",
        "prefect",
        "vllm",
    ):
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    return versions


@contextmanager
def _explain_out_of_memory(address: Address) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, RuntimeError) and not re.search(
            "out of memory|can't allocate memory", str(error)
        ):
            raise
        raise GrpoFlowError(
            f"{address} ran out of memory. Nothing committed is lost. Resume with a lower "
            "learner.token_budget or sampling.vllm.gpu_memory_utilization, "
            "or with learner.activation_checkpointing=true."
        ) from error


@dataclass(frozen=True)
class Job:
    stage: Stage
    address: Address
    inputs: Inputs

    def links(self) -> dict[str, Link]:
        links: dict[str, Link] = {}
        for name, value in self.inputs.items():
            if isinstance(value, list):
                links |= {f"{name}.{index}": artifact.link for index, artifact in enumerate(value)}
            else:
                links[name] = value.link
        return links


# How a job that is not yet committed gets run: directly, as a Prefect task, under a progress bar.
Perform = Callable[[Job], Artifact]
Wrap = Callable[[Perform], Perform]


class Executor:
    """Drives a run whose lock the caller holds."""

    def __init__(self, folder: RunFolder, config: Config) -> None:
        self._folder = folder
        self._config = config
        self._runtime = Runtime.of(config, folder.record().rounds)
        self._sources: dict[str, str] = {}
        self.resident = Resident(folder, self._runtime, replay)

    def _load_functions(self) -> None:
        """A function that cannot load fails before any work, and one whose file has changed is recorded."""
        functions = functions_of(self._config)
        sources = {key: source_id(function) for key, function in functions.items()}
        if sources == self._sources:
            return
        for key, function in functions.items():
            self.resident.scorer.function(function, sources[key]).start()
        known = self._folder.record().functions
        changes = {
            key: (known[key], source) for key, source in sources.items() if known.get(key, source) != source
        }
        for key in changes:
            log.info("%s has changed. Committed scores stay as they are.", functions[key].path)
        events = [Event(kind="function_changed", details=changes)] if changes else []
        self._folder.amend_record(*events, functions=sources)
        self._sources = sources

    def perform(self, job: Job) -> Artifact:
        self._load_functions()
        started_at = now()
        stage, links = job.stage, job.links()
        settings = stage.settings(self._config)
        seed = derive_seed(self._config.seed, str(job.address))
        meaning = settings.model_dump(mode="json", exclude=stage.locations)
        fingerprint = hash_value(
            [stage.version, {name: link.id for name, link in links.items()}, meaning, seed]
        )
        self.resident.begin_stage()
        with _explain_out_of_memory(job.address), self._folder.draft(job.address) as draft:
            summary = stage.run(
                Work(job.address, seed, draft, self.resident, self._runtime), settings, **job.inputs
            )
            files = draft.files()
            manifest = Manifest(
                stage=stage.name,
                stage_version=stage.version,
                address=str(job.address),
                id=hash_value([fingerprint, {name: file.sha256 for name, file in files.items()}]),
                fingerprint=fingerprint,
                inputs=links,
                settings=settings.model_dump(mode="json"),
                runtime=self._runtime.model_dump(mode="json") | self.resident.compute.describe(),
                seed=seed,
                files=files,
                summary=summary,
                versions=_versions(),
                started_at=started_at,
                finished_at=now(),
            )
            artifact = self._folder.commit(draft, manifest)
        self.resident.committed(artifact)
        if stage.name == "checkpoint":
            self._drop_superseded_checkpoints()
        return artifact

    def _drop_superseded_checkpoints(self) -> None:
        for address in self._folder.addresses("checkpoint")[:-1]:
            if address.step is not None:
                self._folder.remove(address)

    def _walk(self, rounds: int, perform: Perform) -> None:
        newest_update = max(
            (address.position for address in self._folder.addresses("update")), default=(0, 0)
        )

        def run(
            stage: Stage, round: int, step: int | None = None, /, **given: Artifact | list[Artifact] | None
        ) -> Artifact:
            inputs = {name: value for name, value in given.items() if value is not None}
            job = Job(stage, Address(round, step, stage.name), inputs)
            artifact = self._folder.find(job.address)
            is_mid_round_checkpoint = stage.name == "checkpoint" and step is not None
            if is_mid_round_checkpoint and job.address.position < newest_update:
                return cast(Artifact, inputs["policy"])  # The run has moved on, and nothing links to these.
            if artifact is None:
                return perform(job)
            if artifact.manifest.inputs != job.links():
                raise DamagedRunError(
                    f"{artifact.path} was made from other inputs than the run now holds. "
                    "Restore the run from a copy."
                )
            return artifact

        iterative_grpo(self._config, rounds, run)

    def _walk_until_done(self, rounds: int, perform: Perform) -> None:
        while True:
            try:
                return self._walk(rounds, perform)
            except UnusableArtifactError as error:
                kept_in = self._folder.supersede(error.address, str(error))
                note = f"{error} {error.address}, and what was made from it, is kept in {kept_in}."
                if not isinstance(error, NotReproducibleError):
                    raise GrpoFlowError(note) from error
                log.warning("%s The run goes on from there.", note)

    def run(self, rounds: int, *wrappers: Wrap) -> None:
        """Bring the run to the end of round `rounds`, and record how that went."""
        perform: Perform = self.perform
        for wrap in wrappers:
            perform = wrap(perform)
        try:
            self._drop_superseded_checkpoints()
            self._walk_until_done(rounds, perform)
        except Exception as error:
            message = (
                str(error)
                if isinstance(error, GrpoFlowError)
                else f"{type(error).__name__}: {first_line(error)}"
            )
            with suppress(GrpoFlowError):  # A full disk may not even take this.
                self._folder.amend_record(outcome="failed", error=message)
            raise
        finally:
            self.resident.close()
        is_finished = rounds >= self._folder.record().rounds
        self._folder.amend_record(outcome="finished" if is_finished else None, advancing=None)
