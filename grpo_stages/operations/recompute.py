"""The second half of an audit: run each stage again on its stored inputs, and compare.

Sampled tokens, tools' results, the warm start and the reward models' weights are taken as stored. All else
follows from them.
"""

import math
import tempfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from ...storage import Address, Artifact, Draft, GrpoFlowError, RunFolder, UserError, first_line, flatten
from ...storage.audit import Audit, Finding, add_findings
from ...storage.comparison import Difference, differences
from ...storage.errors import BucketDownError, PrunedError
from ..config import Runtime
from ..config.inline import restore_functions
from ..core.errors import UntrustedCodeError, WorkerLostError
from ..core.log import log
from ..execution.executor import library_versions
from ..execution.job import Job
from ..execution.reapplying import TOLERANCE, Reapplier
from ..execution.services import Services
from ..plan import STAGES_BY_NAME
from ..rewards.functions.plugins import Plugin, require_trust
from ..stages.stage import Stage, StageContext, Summary
from .recorded import RecordedInputs, RecordedSampler, RecordedScorer, RecordedTools

ARITHMETIC_TOLERANCE = 1e-6  # A summary is computed before its numbers are stored as float32.


def _inputs(folder: RunFolder, artifact: Artifact) -> dict[str, Any]:
    inputs: dict[str, Any] = {}
    for key in artifact.manifest.inputs:
        name, is_listed, _ = key.partition(".")
        found = folder.input_of(artifact, key)
        inputs[name] = [*inputs.get(name, ()), found] if is_listed else found
    return inputs


def _runtime(artifact: Artifact, processes: int | None = None) -> Runtime:
    recorded = artifact.manifest.runtime
    learner = recorded["learner"] | {key: recorded[key] for key in ("device", "precision")}
    known = {key: value for key, value in recorded.items() if key in Runtime.model_fields}
    return Runtime.model_validate(known | {"learner": learner}).for_reading(processes)


def _summary_differences(stored: Summary, summary: Summary) -> Iterator[Difference]:
    old = dict(flatten(stored))
    for key, new in flatten(summary):
        if key == "engine" or key not in old or old[key] == new:
            continue
        difference = Difference(file="manifest.json", column=key, change="differs")
        if isinstance(new, float) and isinstance(old[key], float):
            if math.isclose(new, old[key], rel_tol=ARITHMETIC_TOLERANCE):
                continue
            difference.largest = abs(new - old[key])
            difference.mean_before, difference.mean_after = old[key], new
        yield difference


def _is_rounding(difference: Difference, tolerance: float) -> bool:
    if not tolerance:
        return False
    # Even the smallest rounding can change these by a large amount.
    if difference.column in ("weights_digest", "critic_digest", "clip_fraction"):
        return True
    scale = 1 + abs(difference.mean_before or 0)
    return difference.largest is not None and difference.largest <= tolerance * scale


class _Recomputation:
    def __init__(self, folder: RunFolder, audit: Audit, runtime: Runtime, trust_code: bool) -> None:
        self._folder = folder
        self._audit = audit
        self._trust_code = trust_code
        self._reapplier = Reapplier(folder, self._check_code)
        self._services = Services(folder, runtime, self._reapplier)
        self._policies = self._services.policies
        self._pinned = RecordedInputs(folder)
        self.not_run: dict[str, str] = {}  # Each function or judge that was not asked, and the reason.
        self.problems: list[tuple[Address, str]] = []
        # If the run continued from weights rebuilt up to rounding, its updates cannot repeat exactly.
        self._inexact_from = min((first.order for first, _ in folder.inexact_replays()), default=(math.inf,))

    def _check_code(self, plugin: Plugin) -> None:
        require_trust(self._trust_code, plugin)
        if not plugin.is_unchanged():
            raise UntrustedCodeError(f"{plugin.path} has changed, or is not here.")

    def _should_match(self, artifact: Artifact) -> bool:
        """Say whether the same set-up made this artifact, so that any difference can only mean damage."""
        here, manifest = self._services.hosting.host.describe(), artifact.manifest
        is_alike = all(manifest.runtime.get(key) == value for key, value in here.items())
        is_exact = self._policies.trusts_digests and not self._reapplier.is_inexact
        return here["deterministic"] and is_alike and is_exact and manifest.versions == library_versions()

    def _differences(self, stage: Stage, artifact: Artifact) -> list[Difference]:
        scorer = RecordedScorer(self._services.graders, artifact, self._trust_code)
        self._pinned.manifest = artifact.manifest
        settings = stage.recorded_settings(artifact)
        for _, value in settings:
            for each in value if isinstance(value, tuple) else [value]:
                if isinstance(each, Plugin):
                    self._check_code(each)
        sampler = RecordedSampler(artifact, self._policies.trusts_digests)
        with tempfile.TemporaryDirectory() as scratch:
            draft = Draft(Path(scratch), stage.name)
            context = StageContext(
                artifact.address,
                artifact.manifest.seed,
                draft,
                _runtime(artifact),
                self._pinned,
                artifact.manifest.stage_version,
            )
            job = Job(stage, artifact.address, _inputs(self._folder, artifact))
            self._services.begin(job, context, sampler=sampler, scorer=scorer, tools=RecordedTools(artifact))
            summary = stage.run(context, settings, **job.inputs)
            found = list(differences(artifact, draft.path, draft.files()))
        self._services.committed(artifact)
        self.not_run |= scorer.not_run
        if scorer.has_other_rules:
            found = [each for each in found if each.file not in stage.files_of_answers]
        return found or list(_summary_differences(artifact.summary, summary))

    def _check_checkpoint(self, checkpoint: Artifact) -> None:
        """Check that a checkpoint holds the weights of its update.

        Loading it checks its digest. The next update then starts from it, which tests its optimizer's state.
        """
        update = self._folder.input_of(checkpoint, "policy")
        if (
            update.summary["weights_digest"] != checkpoint.summary["weights_digest"]
            and self._policies.trusts_digests
        ):
            self.problems.append((checkpoint.address, f"it does not hold the weights of {update.address}"))
        elif not checkpoint.is_pruned:
            self._policies.forget()
            self._policies.learner(checkpoint)

    def _tolerance(self, artifact: Artifact, difference: Difference) -> float:
        if not STAGES_BY_NAME[artifact.address.stage].may_round(artifact, difference):
            return ARITHMETIC_TOLERANCE
        precisions = (artifact.manifest.runtime["precision"], self._policies.precision)
        return 0 if self._should_match(artifact) else max(TOLERANCE[precision] for precision in precisions)

    def _recompute(self, stage: Stage, artifact: Artifact) -> None:
        found = self._differences(stage, artifact)
        self._audit.recomputed += 1
        if not found:
            return
        if beyond := [each for each in found if not _is_rounding(each, self._tolerance(artifact, each))]:
            self.problems.append((artifact.address, f"recomputing gives another result: {beyond[0]}"))
            return
        self._audit.not_reproducible_here.append(
            Finding(address=str(artifact.address), message=str(found[0]))
        )
        self._reapplier.is_inexact |= artifact.address.facts.is_update

    def check(self, artifact: Artifact) -> None:
        if artifact.address.order >= self._inexact_from:
            self._policies.trusts_digests, self._reapplier.is_inexact = False, True
        if artifact.address.facts.pins_inputs:
            self._pinned = RecordedInputs(self._folder, artifact.address.round)
        stage = STAGES_BY_NAME[artifact.address.stage]
        try:
            if artifact.address.facts.is_checkpoint:
                self._check_checkpoint(artifact)
            elif stage.can_be_recomputed and stage.version < artifact.manifest.stage_version:
                self._audit.notes.append(
                    f"Not recomputed: {stage.name}, which a newer grpo-flow has changed."
                )
            elif stage.can_be_recomputed:
                self._recompute(stage, artifact)
        except UntrustedCodeError as error:
            self._audit.notes.append(f"Not recomputed: {artifact.address.stage}. {error}")
        except PrunedError:
            self._audit.notes.append(f"Not recomputed: {artifact.address.stage}, where its model was pruned.")
        except (GrpoFlowError, LookupError, ValueError) as error:
            if isinstance(error, UserError | WorkerLostError | BucketDownError):
                raise  # The fault is not in the run. For example, a model cannot be downloaded.
            self.problems.append((artifact.address, f"it cannot be recomputed: {first_line(error)}"))

    def close(self) -> None:
        self._services.close()


def recompute(audit: Audit, trust_code: bool, processes: int | None = None) -> None:
    """Recompute a run's stages, and add the findings to `audit`. Stop at the first broken artifact.

    The run's files must already have passed the audit. The user's own code runs only with `trust_code`.
    """
    folder = RunFolder(audit.run)
    artifacts = folder.artifacts()
    if not artifacts:
        return
    restore_functions(folder)
    runtime = _runtime((folder.artifacts("update") or artifacts)[-1], processes)
    with closing(_Recomputation(folder, audit, runtime, trust_code)) as recomputation:
        for artifact in artifacts:
            if artifact.path.exists():  # A trainer may have dropped a checkpoint since.
                recomputation.check(artifact)
            if recomputation.problems:
                break
            if artifact.address.facts.is_checkpoint and artifact.address.step is None:
                log.info("Recomputed round %d.", artifact.address.round)
    add_findings(audit, artifacts, recomputation.problems)
    not_run = recomputation.not_run
    audit.notes += [
        f"The values of {path} were taken as stored: {reason}." for path, reason in not_run.items()
    ]
    audit.notes = list(dict.fromkeys(audit.notes))
