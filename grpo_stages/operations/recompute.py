"""The second half of an audit: run each stage again on its stored inputs, and compare.

Sampled tokens, the warm start and the reward models' weights are taken as stored. All else follows from them.
"""

import logging
import math
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Any

from ...storage.address import Address
from ...storage.artifact import Artifact, Draft
from ...storage.audit import Audit, Finding, add_findings
from ...storage.comparison import Difference, differences
from ...storage.errors import GrpoFlowError, UserError, first_line
from ...storage.manifest import Manifest, flatten
from ...storage.run_folder import RunFolder
from ..config.runtime import Runtime
from ..core.errors import UntrustedCodeError, WorkerLostError
from ..core.tokenizing import decode
from ..engines.protocols import Sampler
from ..execution.executor import library_versions
from ..execution.reapplying import TOLERANCE
from ..execution.resident import Resident
from ..rewards.functions.plugins import Plugin
from ..stages import score
from ..stages.advantage import ADVANTAGE
from ..stages.evaluate import EVALUATE
from ..stages.logprobs import LOGPROBS
from ..stages.reset_reference import RESET_REFERENCE
from ..stages.reward_data import REWARD_DATA
from ..stages.sample import SAMPLE
from ..stages.score import SCORE
from ..stages.stage import Stage, StageContext, Summary
from ..stages.step_labels import STEP_LABELS
from ..stages.update import UPDATE
from .recorded import RecordedSampler, RecordedScorer

log = logging.getLogger("grpo_flow")

RECOMPUTED = {
    stage.name: stage
    for stage in (
        SAMPLE,
        SCORE,
        LOGPROBS,
        ADVANTAGE,
        UPDATE,
        STEP_LABELS,
        REWARD_DATA,
        RESET_REFERENCE,
        EVALUATE,
    )
}
ARITHMETIC_TOLERANCE = 1e-6  # A summary is of numbers that the table then holds as float32.


class _AuditingResident(Resident):
    def __init__(self, folder: RunFolder, runtime: Runtime, trust_code: bool) -> None:
        super().__init__(folder, runtime)
        self.scorer: RecordedScorer = RecordedScorer(trust_code)
        self.trusts_code = trust_code

    def require_trust(self, plugin: Plugin | None) -> None:
        super().require_trust(plugin)
        if plugin is not None and not plugin.is_unchanged():
            raise UntrustedCodeError(f"{plugin.path} has changed, or is not here.")

    @cached_property
    def engine(self) -> str:
        return RecordedSampler.name

    def sampler(self, policy: Artifact, *, is_frozen: bool = False) -> Sampler:
        assert self.scorer.artifact is not None
        digest = policy.summary.get("weights_digest") if self.trusts_digests else None
        return RecordedSampler(self.scorer.artifact, digest)

    def sampled_model(self, policy: Artifact, *, is_frozen: bool = False) -> None:
        """The tokens are taken as stored, so there is no sampler to check."""

    @property
    def _manifest(self) -> Manifest:
        assert self.scorer.artifact is not None
        return self.scorer.artifact.manifest

    def decode(self, ids: Sequence[int]) -> str:
        """Version 1 of every stage left special tokens out of the text."""
        return decode(self.tokenizer, ids, keeps_special=self._manifest.stage_version > 1)

    def today(self) -> date:
        """Version 1 of every stage let a reward model's template read the clock."""
        return (
            super().today()
            if self._manifest.stage_version > 1
            else self._manifest.started_at.astimezone().date()
        )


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
            difference.largest, difference.mean_before, difference.mean_after = (
                abs(new - old[key]),
                old[key],
                new,
            )
        yield difference


def _is_from_models(artifact: Artifact, difference: Difference) -> bool:
    """Whether a model's rounding could explain it: in the model's own column, or in a true sum with that."""
    if artifact.address.stage == "evaluate":
        return "reward_model" in artifact.manifest.inputs and (
            difference.column == "score" or difference.file == "rates.parquet"
        )
    if artifact.address.stage != "score":
        return artifact.address.stage in ("logprobs", "update")
    rewards = score.Settings.model_validate(artifact.manifest.settings).rewards
    if difference.column != "reward":
        return any(score.is_learned(reward) and reward.column == difference.column for reward in rewards)
    return all(row["reward"] in (None, score.weighted_sum(rewards, row)) for row in artifact.rows("scores"))


def _is_rounding(difference: Difference, tolerance: float) -> bool:
    if not tolerance:
        return False
    # Rounding moves these by steps.
    if difference.column in ("weights_digest", "critic_digest", "clip_fraction"):
        return True
    scale = 1 + abs(difference.mean_before or 0)
    return difference.largest is not None and difference.largest <= tolerance * scale


class _Recomputation:
    def __init__(self, folder: RunFolder, audit: Audit, runtime: Runtime, trust_code: bool) -> None:
        self._folder = folder
        self._audit = audit
        self.resident = _AuditingResident(folder, runtime, trust_code)
        self.problems: list[tuple[Address, str]] = []
        # A run that went on from weights rebuilt up to rounding has no exact way through its updates.
        self._inexact_from = min((first.order for first, _ in folder.inexact_replays()), default=(math.inf,))

    def _should_match(self, artifact: Artifact) -> bool:
        """Whether this is the very set-up that made it, on which other bits can only mean damage."""
        here, manifest = self.resident.host.describe(), artifact.manifest
        return (
            here["deterministic"]
            and all(manifest.runtime.get(key) == value for key, value in here.items())
            and manifest.versions == library_versions()
            and self.resident.trusts_digests
            and not self.resident.is_inexact
        )

    def _differences(self, stage: Stage, artifact: Artifact) -> list[Difference]:
        self.resident.scorer.artifact = artifact
        self.resident.begin_stage()
        with tempfile.TemporaryDirectory() as scratch:
            draft = Draft(Path(scratch), stage.name)
            context = StageContext(
                artifact.address, artifact.manifest.seed, draft, self.resident, _runtime(artifact)
            )
            summary = stage.run(context, stage.recorded_settings(artifact), **_inputs(self._folder, artifact))
            found = list(differences(artifact, draft.path, draft.files()))
        self.resident.committed(artifact)
        return found or list(_summary_differences(artifact.summary, summary))

    def _check_checkpoint(self, checkpoint: Artifact) -> None:
        """Loading compares its digest. The next update then starts from it, and so tries its optimizer."""
        update = self._folder.input_of(checkpoint, "policy")
        if (
            update.summary["weights_digest"] != checkpoint.summary["weights_digest"]
            and self.resident.trusts_digests
        ):
            self.problems.append((checkpoint.address, f"it does not hold the weights of {update.address}"))
        elif not checkpoint.is_pruned:
            self.resident.forget_policy()
            self.resident.learner(checkpoint)

    def _tolerance(self, artifact: Artifact, difference: Difference) -> float:
        if not _is_from_models(artifact, difference):
            return ARITHMETIC_TOLERANCE
        precisions = (artifact.manifest.runtime["precision"], self.resident.host.describe()["precision"])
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
        self.resident.is_inexact |= stage.name == "update"

    def check(self, artifact: Artifact) -> None:
        if artifact.address.order >= self._inexact_from:
            self.resident.trusts_digests, self.resident.is_inexact = False, True
        stage = RECOMPUTED.get(artifact.address.stage)
        try:
            if artifact.address.stage == "checkpoint":
                self._check_checkpoint(artifact)
            elif stage and stage.version < artifact.manifest.stage_version:
                self._audit.notes.append(
                    f"Not recomputed: {stage.name}, which a newer grpo-flow has changed."
                )
            elif stage:
                self._recompute(stage, artifact)
        except UntrustedCodeError as error:
            self._audit.notes.append(f"Not recomputed: {artifact.address.stage}. {error}")
        except (GrpoFlowError, LookupError, ValueError) as error:
            if isinstance(error, UserError | WorkerLostError):
                raise  # Of this machine, such as a model that cannot be downloaded, and not of the run.
            self.problems.append((artifact.address, f"it cannot be recomputed: {first_line(error)}"))

    def close(self) -> None:
        self.resident.close()


def recompute(audit: Audit, trust_code: bool, processes: int | None = None) -> None:
    """Add to the audit of a run whose files are sound. It stops at the first broken artifact."""
    folder = RunFolder(audit.run)
    artifacts = folder.artifacts()
    if not artifacts:
        return
    runtime = _runtime((folder.artifacts("update") or artifacts)[-1], processes)
    with closing(_Recomputation(folder, audit, runtime, trust_code)) as recomputation:
        for artifact in artifacts:
            if artifact.path.exists():  # A trainer may have dropped a checkpoint since.
                recomputation.check(artifact)
            if recomputation.problems:
                break
            if artifact.address.stage == "checkpoint" and artifact.address.step is None:
                log.info("Recomputed round %d.", artifact.address.round)
    add_findings(audit, artifacts, recomputation.problems)
    not_run = recomputation.resident.scorer.not_run
    audit.notes += [
        f"The values of {path} were taken as stored: {reason}." for path, reason in not_run.items()
    ]
    audit.notes = list(dict.fromkeys(audit.notes))
