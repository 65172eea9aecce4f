"""Stand-ins that answer from an artifact's tables, for what an audit cannot or may not run again."""

from collections.abc import Sequence
from datetime import date

from ...storage import Address, Artifact, Manifest, UserError
from ...storage.catalog import ROLLOUT_TABLES
from ..config import Function
from ..config.sections.rewards import FunctionReward
from ..core.rollouts import Rollouts
from ..core.seeds import derive_seed
from ..core.tokenizing import decode
from ..engines.protocols import Completion, Decoding, Request
from ..rewards.functions.function_source import source_id
from ..rewards.functions.user_function import RewardValue, TrainerState
from ..rewards.outputs import RewardInput
from ..rewards.scorer import Scorer
from ..stages.pinned import PinnedInputs


def _rollouts(artifact: Artifact) -> Rollouts:
    return Rollouts.concat(
        [Rollouts.read(artifact, name) for name in ROLLOUT_TABLES if name in artifact.table_names]
    )


class RecordedInputs(PinnedInputs):
    """The pinned inputs as the stage that is being recomputed saw them."""

    manifest: Manifest

    def decode(self, ids: Sequence[int]) -> str:
        """Return the text of sampled tokens. Version 1 of every stage left special tokens out."""
        return decode(self.tokenizer, ids, keeps_special=self.manifest.stage_version > 1)

    def today(self) -> date:
        """Return the date for reward models. Version 1 of every stage let their templates read the clock."""
        is_pinned = self.manifest.stage_version > 1
        return super().today() if is_pinned else self.manifest.started_at.astimezone().date()


class RecordedSampler:
    """Answers each request with the stored rollout that has its seed."""

    engine = "recorded"

    def __init__(self, artifact: Artifact, trusts_digests: bool) -> None:
        self._batch = batch = _rollouts(artifact)
        self._places = {
            derive_seed(artifact.manifest.seed, name): at for at, name in enumerate(batch.rollout_id)
        }
        self._trusts_digests = trusts_digests

    def complete(
        self, address: Address, policy: Artifact, requests: list[Request], decoding: Decoding, is_frozen: bool
    ) -> tuple[list[Completion], str | None]:
        """Return the stored completions, and the policy's digest if the run recorded one."""
        completions = []
        for index in (self._places[request.seed] for request in requests):
            logprobs = self._batch.sampler_logprobs[index] or []
            ids = self._batch.completion_ids[index][-len(logprobs) :]  # This leaves out any given prefix.
            completions.append(Completion(ids, logprobs, "stop" if ids[-1] in decoding.eos_ids else "length"))
        digest = policy.summary.get("weights_digest") if self._trusts_digests else None
        return completions, digest or next(iter(self._batch.policy_digest), None)


class RecordedScorer(Scorer):
    """A scorer that runs a user's function only if it is trusted and unchanged."""

    def __init__(self, trust_code: bool) -> None:
        super().__init__()
        self._trust_code = trust_code
        self.artifact: Artifact | None = None  # The one being recomputed.
        self.not_run: dict[str, str] = {}  # The path of each function that was not run, and the reason.

    def _obstacle(self, settings: Function, source: str) -> str | None:
        if not self._trust_code:
            return "it is code, which runs only with --trust-code"
        try:
            return None if source_id(settings) == source else "its file has changed"
        except UserError:
            return "its file is not here"

    def _recorded(self, settings: Function) -> dict[str, RewardValue]:
        assert self.artifact is not None
        if "scores" not in self.artifact.table_names:
            batch = _rollouts(self.artifact)
            return dict(zip(batch.rollout_id, map(RewardValue, batch.label, batch.label_error), strict=True))
        column, source = (
            (settings.column,) * 2 if isinstance(settings, FunctionReward) else ("label", "judge")
        )
        errors = {
            row["rollout_id"]: row["error"] for row in self.artifact.rows("errors") if row["source"] == source
        }
        steps: dict[str, tuple[float | None, ...]] = {}
        if getattr(settings, "per_step", False) and "steps" in self.artifact.table_names:
            for step in self.artifact.rows("steps"):
                steps[step["rollout_id"]] = (*steps.get(step["rollout_id"], ()), step[column])
        numbers = {row["rollout_id"]: row[column] for row in self.artifact.rows("scores")}
        return {
            name: RewardValue(value, errors.get(name), steps.get(name)) for name, value in numbers.items()
        }

    def call(
        self, settings: Function, source: str, outputs: Sequence[RewardInput], progress: TrainerState
    ) -> list[RewardValue]:
        """Call the function if it may run. Otherwise return the stored values, and note the reason."""
        if (obstacle := self._obstacle(settings, source)) is None:
            return super().call(settings, source, outputs, progress)
        self.not_run[settings.path] = obstacle
        values = self._recorded(settings)
        return [values[output.rollout_id] for output in outputs]
