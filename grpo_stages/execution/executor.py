"""Running the plan. A stage that is committed is skipped, and any other is run and then committed."""

import platform
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from importlib.metadata import PackageNotFoundError, version

from ...storage import (
    PINNED_MODELS,
    PINNED_PROMPTS,
    Address,
    Artifact,
    DamagedRunError,
    GrpoFlowError,
    RunFolder,
    UserError,
    first_line,
)
from ...storage.altering import supersede
from ...storage.buckets.locations import shown
from ...storage.labelling import WAITING, Waiting
from ...storage.manifest import Manifest, fingerprint_of, flatten, id_of, now
from ...storage.record import Event
from ...storage.unfinished import UnfinishedWork
from ...storage.verdicts import VerdictStore, count_calls, stored_verdicts
from ..config import ConfigHistory, HumanJudge, Runtime
from ..config.runtime import EarlierRounds
from ..config.toolset import Toolset
from ..core.errors import NotReproducibleError, UnusableArtifactError, WaitingForLabels, WorkerLostError
from ..core.log import log
from ..core.seeds import derive_seed
from ..rewards.functions.function_source import functions_of, source_id
from ..rewards.functions.plugins import Plugin
from ..rewards.sandbox.programs import require_working
from ..rewards.scorer import Asking
from ..stages.common.budget import Budget, sizes_of_test_sets
from ..stages.stage import StageContext
from .checkpointing import Checkpoints
from .job import Job, JobWrapper, Plan, RunJob, StopWalk, training, walk
from .reapplying import Reapplier
from .scheduling import Pending, Scheduler
from .services import Services

_RECORDED_PACKAGES = ("torch", "transformers", "tokenizers", "numpy", "pyarrow", "prefect", "vllm")


@cache
def library_versions() -> dict[str, str]:
    """Return the versions of Python and of the main installed libraries, which every manifest records."""
    versions = {"python": platform.python_version()}
    for package in ("grpo-flow", *_RECORDED_PACKAGES):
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
            "learner.token_budget, a lower sampling.vllm.gpu_memory_utilization, more learner.processes "
            "or learner.activation_checkpointing=true. Without Ray, learner.offload=true also saves memory."
        ) from error


class Executor:
    """Runs the stages that a run still lacks, and commits them. The caller must hold the run's lock."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._configs = ConfigHistory.of(folder)
        self._is_rerun = folder.record().is_rerun
        self._sources: dict[str, str] = {}
        self._losses: Counter[Address] = Counter()  # How often each stage has lost its workers.
        self._performing = PINNED_MODELS
        self._scheduler = Scheduler()
        self._verdicts = VerdictStore(folder)
        self._verdicts.recover_unsent()
        self._enter_phase(max((address.round for address in folder.addresses()), default=0))

    def _runtime_of(self, round: int) -> Runtime:
        record, earlier = self._folder.record(), self._configs.before(round)
        planned = record.steps_in(record.rounds)
        if self._is_rerun and (
            origin := self._folder.inheritance
        ):  # The stage must be told what it was then.
            recorded = origin.parent.require(origin.at).manifest.runtime
            planned, earlier = recorded["planned_steps"], EarlierRounds(**recorded.get("earlier", {}))
        elif earlier.next_round:
            asked = ((Address.parse(each.address), each) for each in stored_verdicts(self._folder))
            fixed = (each for at, each in asked if at.round < earlier.next_round and at.stage != "label")
            earlier = earlier.model_copy(update={"questions": count_calls(fixed)})
        return Runtime.of(self._configs.at(round)).model_copy(
            update={"planned_steps": planned, "earlier": earlier}
        )

    def _enter_phase(self, round: int) -> None:
        """Take up a round's config, with new services, since samplers and workers are sized for a config."""
        self._config, self._runtime = self._configs.at(round), self._runtime_of(round)
        self._limit_is_unchecked, self._sources = self._config.labels is not None, {}
        reapplier = Reapplier(self._folder, on_inexact=self._record_inexact)
        self.services = Services(self._folder, self._runtime, reapplier, Toolset.of(self._config))
        self._checkpoints = Checkpoints(self._folder, self.services.policies, self._run_and_commit)

    def _record_inexact(self, first: Address, last: Address) -> None:
        # If no later stage has begun, the weights were rebuilt to repair that round's checkpoint.
        has_begun = self._performing.order > last.order
        at = self._performing if has_begun else Address(last.round, None, "checkpoint")
        details = {"first": str(first), "last": str(last), "at": str(at)}
        self._folder.amend_record(Event(kind="inexact_replay", details=details))

    def _load_functions(self) -> None:
        """Load the user's functions, and record any whose file has changed.

        A function or a sandbox that cannot be started then fails before the stage does any work.
        """
        functions = functions_of(self._config)
        for path in self._config.plugins:
            Plugin.of(path)
        for tests in self._config.unit_tests:
            require_working(tests)
        sources = {key: source_id(function) for key, function in functions.items()}
        if sources == self._sources:
            return
        self._scheduler.wait_for_earlier()
        for key, function in functions.items():
            self.services.graders.caller(function, sources[key]).start()
        known = self._folder.record().functions
        changes = {  # Under a new config, a key may stand for a function of another name.
            key: (known[key], source)
            for key, source in sources.items()
            if known.get(key, source) != source and known[key].partition("@")[0] == source.partition("@")[0]
        }
        for key in changes:
            log.info("%s has changed. Committed scores stay as they are.", functions[key].path)
        events = [Event(kind="function_changed", details=changes)] if changes else []
        self._folder.amend_record(*events, functions=sources)
        self._sources = sources

    def _prepare(self, job: Job) -> None:
        """Take up the job's config and functions, and check that the label budget can last."""
        self._performing = job.address
        if self._configs.at(job.address.round) is not self._config:
            self._scheduler.wait_for_earlier()
            self.services.close()
            self._enter_phase(job.address.round)
        if "scorer" in job.stage.needs or not self._is_rerun:
            self._load_functions()
        if self._limit_is_unchecked and not job.address.facts.pins_inputs:
            sizes = sizes_of_test_sets(self._folder.newest("prompts") or self._folder.require(PINNED_PROMPTS))
            spent = sum(
                self._folder.require(at).summary["spent"] for at in self._folder.addresses("label")[-1:]
            )
            Budget.of(self._config).for_labels(
                self._runtime.planned_steps, sizes, spent, self._runtime.earlier
            )
            self._limit_is_unchecked = False

    def _runs_in_background(self, job: Job) -> bool:
        # A run that waits for people must stop at the stage that asks them.
        is_serial = self._is_rerun or isinstance(self._config.judge, HumanJudge)
        is_allowed = self._config.overlap.concurrent and not is_serial
        return is_allowed and job.stage.runs_in_background(job.address, self._runtime)

    def _schedule(self, perform: RunJob, job: Job) -> Artifact | Pending:
        self._prepare(job)
        if self._runs_in_background(job):
            self.services.hosting.describe()  # Only the main thread may start the host.
            return self._scheduler.start(perform, job)
        if job.address.step is None:
            self._scheduler.wait_for_earlier()
        return perform(self._scheduler.ready(job))

    def _wait_to_commit(self, address: Address) -> None:
        """Keep the commits in an order from which a resume has little to rebuild.

        A round's last stage marks it as complete. An update ends the policy that a sampler may still need.
        """
        if self._scheduler.is_in_background and address.step is None:
            self._scheduler.wait_for_earlier()
        elif address.facts.is_update and self._runtime.samples_while_training:
            self._scheduler.wait_for_earlier(lambda earlier: earlier.stage.keeps_sampler)

    def perform(self, job: Job) -> Artifact:
        """Run one job, and commit its artifact. After a checkpoint, delete the ones that it replaces."""
        artifact = self._run_and_commit(job)
        if job.address.facts.is_checkpoint:
            self._scheduler.with_models(self._checkpoints.drop_superseded)  # One may be being loaded.
        return artifact

    def _asking(self, address: Address) -> Asking:
        limit = self._config.labels.limit if self._config.labels else None
        work = UnfinishedWork(self._folder, address)
        return Asking(address, self._verdicts, work, limit, self._config.sampling.group_size)

    def _run_and_commit(self, job: Job) -> Artifact:
        started_at = now()
        stage, links = job.stage, job.links()
        settings = stage.settings(self._config)
        seed = derive_seed(self._config.seed, str(job.address))
        recorded = settings.model_dump(mode="json")
        meaning = dict(flatten(settings.model_dump(mode="json", exclude=stage.locations)))
        locations = [key for key, _ in flatten(recorded) if key not in meaning]
        fingerprint = fingerprint_of(stage.version, links, recorded, locations, seed)
        if stage.trims_memory and job.address.step in (None, 1):
            self.services.hosting.memory.trim()
        asking, scheduler = self._asking(job.address), self._scheduler
        with _explain_out_of_memory(job.address), self._folder.draft(job.address) as draft:
            pinned = self.services.pinned
            context = StageContext(
                job.address, seed, draft, self._runtime, pinned, stage.version, scheduler.with_models
            )
            sampler = self.services.begin(job, context, asking, scheduler.is_in_background)
            scheduler.note_begun()
            summary = stage.run(context, settings, **job.inputs)
            if questions := list(asking.open_questions.values()):
                self._folder.write_document(WAITING, Waiting(address=str(job.address), questions=questions))
                raise WaitingForLabels
            files = draft.files()
            manifest = Manifest(
                stage=stage.name,
                stage_version=stage.version,
                address=str(job.address),
                id=id_of(fingerprint, files),
                fingerprint=fingerprint,
                inputs=links,
                settings=recorded,
                locations=locations,
                runtime=self._runtime.model_dump(mode="json") | self.services.describe(sampler),
                seed=seed,
                files=files,
                summary=summary,
                versions=library_versions(),
                started_at=started_at,
                finished_at=now(),
            )
            self._wait_to_commit(job.address)
            artifact = self._folder.commit(draft, manifest)
        asking.work.discard()
        if not scheduler.is_in_background:
            self.services.committed(artifact)
        return artifact

    def _walk(self, plan: Plan, perform: RunJob) -> None:
        newest_update = max(
            (address.position for address in self._folder.addresses("update")), default=(0, 0)
        )
        only = self._folder.inheritance.at if self._is_rerun and self._folder.inheritance else None

        def visit(job: Job) -> Artifact | Pending | None:
            artifact = self._folder.find(job.address)
            if self._folder.inherits(job.address):
                return artifact if job.is_optional else self._folder.require(job.address)
            if job.address.is_step_checkpoint and job.address.position < newest_update:
                return None  # The run has moved on from that checkpoint.
            if only and job.address.order > only.order:
                return None  # With a lag, the plan asks for later steps first.
            if artifact is None and job.stage.is_due:
                if not job.stage.is_due(self.services.labelling, job.address):
                    return None
            elif artifact is not None and not self._scheduler.ready(job).was_input_of(artifact):
                raise DamagedRunError(
                    f"{shown(artifact.path)} was made from other inputs than the run now holds. "
                    "Restore the run from a copy."
                )
            result = artifact or self._schedule(perform, job)
            if only:
                raise StopWalk
            return result

        with self._scheduler:
            walk(plan, visit)

    def _replace_workers(self, error: WorkerLostError) -> None:
        address = self._scheduler.failed_at or self._performing
        self.services.unload()
        self._losses[address] += 1
        self._folder.amend_record(
            Event(kind="worker_lost", details={"at": str(address), "cause": str(error)})
        )
        if self._losses[address] > self._runtime.ray.retries:
            raise GrpoFlowError(
                f"{address} has lost its workers {self._losses[address]} time(s). {error}\n"
                "Nothing committed is lost. Look for a lack of memory or a bad node in Ray's logs, "
                "and run the same command again."
            ) from error
        log.warning("%s failed. %s Starting new workers.", address, error)

    def _walk_until_done(self, plan: Plan, perform: RunJob) -> None:
        while True:
            try:
                self._checkpoints.mend()
                return self._walk(plan, perform)
            except WorkerLostError as error:
                self._replace_workers(error)
            except UnusableArtifactError as error:
                if self._folder.inherits(error.address):
                    raise UserError(
                        f"{error.address} comes from the parent run, and these settings or this code "
                        f"cannot use it. Fork at that address to make it again. ({error})"
                    ) from error
                kept_in = supersede(self._folder, error.address, str(error))
                note = f"{error} {error.address}, and what was made from it, is kept in {kept_in}."
                if not isinstance(error, NotReproducibleError):
                    self._verdicts.note_outage(error.address)
                    raise GrpoFlowError(note) from error
                log.warning("%s The run goes on from there.", note)

    def run(self, rounds: int, *wrappers: JobWrapper, plan: Plan | None = None) -> None:
        """Bring the run to the end of round `rounds`, or through another plan, and record how that went."""
        perform: RunJob = self.perform
        for wrap in wrappers:
            perform = partial(wrap, perform)
        try:
            self._checkpoints.drop_superseded()
            self._walk_until_done(plan or training(self._configs, rounds), perform)
        except WaitingForLabels:
            self._folder.amend_record(outcome="waiting")
            self._checkpoints.save_before_stopping()
            return
        except Exception as error:
            is_ours = isinstance(error, GrpoFlowError)
            message = str(error) if is_ours else f"{type(error).__name__}: {first_line(error)}"
            with suppress(GrpoFlowError):  # On a full disk, even this write may fail.
                self._folder.amend_record(outcome="failed", error=message)
            self._checkpoints.save_before_stopping()
            raise
        except BaseException:  # Ctrl-C, SIGTERM or Prefect's Cancel.
            self._checkpoints.save_before_stopping()
            raise
        finally:
            self.services.close()
        self._folder.delete(self._folder.path / WAITING)
        is_finished = self._is_rerun or rounds >= self._folder.record().rounds
        self._folder.amend_record(outcome="finished" if is_finished else None, advancing=None)
