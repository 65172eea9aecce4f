"""Stand-ins that answer from an artifact's tables, for what an audit cannot or may not run again."""

from collections.abc import Sequence

from ...storage.artifact import Artifact, Row
from ...storage.errors import UserError
from ...storage.schemas import ROLLOUT_TABLES
from ..config.root import Function, FunctionReward
from ..core.seeds import derive_seed
from ..engines.protocols import Completion, Decoding, Request
from ..rewards.functions.function_source import source_id
from ..rewards.functions.user_function import RewardValue, TrainerState
from ..rewards.outputs import RewardInput
from ..rewards.scorer import Scorer


def _rollouts(artifact: Artifact) -> list[Row]:
    return [row for name in ROLLOUT_TABLES if name in artifact.table_names for row in artifact.rows(name)]


class RecordedSampler:
    name = "recorded"

    def __init__(self, artifact: Artifact, digest: str | None) -> None:
        """`digest` is the policy's, where the run recorded one."""
        self._rows = {
            derive_seed(artifact.manifest.seed, row["rollout_id"]): row for row in _rollouts(artifact)
        }
        self._digest = digest or next((row["policy_digest"] for row in self._rows.values()), None)

    def sync(self, digest: str) -> None:
        """It has no weights."""

    def weights_digest(self) -> str | None:
        return self._digest

    def sample(self, requests: Sequence[Request], decoding: Decoding) -> list[Completion]:
        rows = [self._rows[request.seed] for request in requests]
        return [
            Completion(
                ids := row["completion_ids"][-len(row["sampler_logprobs"]) :],  # Less any given prefix.
                row["sampler_logprobs"],
                "stop" if ids[-1] in decoding.eos_ids else "length",
            )
            for row in rows
        ]

    def sleep(self) -> None:
        """It holds no device memory."""

    close = sleep


class RecordedScorer(Scorer):
    """Runs a user's function only if it is trusted, and is still the code that ran."""

    def __init__(self, trust_code: bool) -> None:
        super().__init__()
        self._trust_code = trust_code
        self.artifact: Artifact | None = None  # The one being recomputed.
        self.not_run: dict[str, str] = {}  # Function -> why.

    def _obstacle(self, settings: Function, source: str) -> str | None:
        if not self._trust_code:
            return "it is code, which runs only with --trust-code"
        try:
            return None if source_id(settings) == source else "its file has changed"
        except UserError:
            return "its file is not here"

    def _recorded(self, settings: Function) -> dict[str, RewardValue]:
        assert self.artifact is not None
        if self.artifact.address.stage != "score":
            return {
                row["rollout_id"]: RewardValue(row["label"], row["label_error"])
                for row in _rollouts(self.artifact)
            }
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
        return {
            row["rollout_id"]: RewardValue(
                row[column], errors.get(row["rollout_id"]), steps.get(row["rollout_id"])
            )
            for row in self.artifact.rows("scores")
        }

    def call(
        self, settings: Function, source: str, outputs: Sequence[RewardInput], progress: TrainerState
    ) -> list[RewardValue]:
        if (obstacle := self._obstacle(settings, source)) is None:
            return super().call(settings, source, outputs, progress)
        self.not_run[settings.path] = obstacle
        values = self._recorded(settings)
        return [values[output.rollout_id] for output in outputs]
