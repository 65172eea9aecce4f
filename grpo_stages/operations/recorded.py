"""Stand-ins that answer from an artifact's tables, for what an audit cannot or may not run again."""

import json
from collections.abc import Sequence
from datetime import date
from itertools import groupby

from ...storage import Address, Artifact, Manifest, UserError
from ...storage.catalog import ROLLOUT_TABLES
from ..config import Function, Judge, LlmJudge, UnitTests
from ..config.sections.rewards import RewardSource
from ..core.rollouts import Rollouts
from ..core.seeds import derive_seed
from ..core.tokenizing import decode
from ..engines.protocols import Completion, Decoding, Request
from ..environments.protocols import Result, Start, StoredRewards, ToolCall
from ..environments.turns import turn_seed
from ..rewards.functions.function_source import source_id
from ..rewards.graders import Graders
from ..rewards.judges.questions import Grader
from ..rewards.outputs import RewardInput, RewardValue, TrainerState
from ..rewards.scorer import GoldRule, Scorer
from ..rewards.verifier import RULES_VERSION, Verifier
from ..stages.common.stored_rewards import stored_logged, stored_values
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
    """Answers each request with the stored rollout, or turn of one, that has its seed."""

    engine = "recorded"

    def __init__(self, artifact: Artifact, trusts_digests: bool) -> None:
        self._batch = batch = _rollouts(artifact)
        self._turns: dict[int, tuple[list[int], list[float]]] = {}
        for index, name in enumerate(batch.rollout_id):
            logprobs = batch.sampler_logprobs[index] or []
            ids = batch.completion_ids[index][-len(logprobs) :]  # This leaves out any given prefix.
            runs = groupby(
                range(len(logprobs)), (batch.loss_mask[index] or [True] * len(logprobs)).__getitem__
            )
            for turn, places in enumerate(list(run) for is_sampled, run in runs if is_sampled):
                span = slice(places[0], places[-1] + 1)
                self._turns[turn_seed(derive_seed(artifact.manifest.seed, name), turn)] = (
                    ids[span],
                    logprobs[span],
                )
        self._trusts_digests = trusts_digests

    def complete(
        self, address: Address, policy: Artifact, requests: list[Request], decoding: Decoding, is_frozen: bool
    ) -> tuple[list[Completion], str | None]:
        """Return the stored completions, and the policy's digest if the run recorded one."""
        completions = [decoding.completion(*self._turns[request.seed]) for request in requests]
        digest = policy.summary.get("weights_digest") if self._trusts_digests else None
        return completions, digest or next(iter(self._batch.policy_digest), None)


class RecordedTools:
    """Answers for the tools and the environments with what they returned when the stage ran."""

    max_rollouts = None

    def __init__(self, artifact: Artifact) -> None:
        self._batch = batch = _rollouts(artifact)
        self._places = {name: index for index, name in enumerate(batch.rollout_id)}

    def begin(self, policy_id: str, starts: Sequence[Start]) -> list[str | None]:
        """Return the stored observations."""
        return [self._batch.observation[self._places[start.rollout_id]] for start in starts]

    def call(self, calls: Sequence[ToolCall]) -> list[Result]:
        """Return the stored results."""
        own = (
            json.loads(self._batch.tool_calls[self._places[call.rollout_id]] or "[]")[call.number]
            for call in calls
        )
        return [Result(each["result"], each["status"]) for each in own]

    def finish(self, outputs: Sequence[RewardInput], progress: TrainerState) -> list[StoredRewards]:
        """Return the stored rewards."""
        return [
            json.loads(self._batch.environment_rewards[self._places[each.rollout_id]] or "{}")
            for each in outputs
        ]


class RecordedScorer(Scorer):
    """A scorer that runs a user's function only if it is trusted, unchanged and free of a budget."""

    def __init__(self, graders: Graders, artifact: Artifact, trust_code: bool) -> None:
        super().__init__(graders)
        self.artifact, self._trust_code = artifact, trust_code
        self.not_run: dict[str, str] = {}  # Each function or judge that was not asked, and the reason.
        self.has_other_rules = False  # Whether the artifact's answers were read by other rules.

    def _obstacle(self, grader: Grader, verifier: Verifier) -> str | None:
        settings, source = grader
        if not isinstance(settings, Function | UnitTests) or (
            verifier.has_budget and verifier.is_judge(grader)
        ):
            return "an audit does not ask the judge again"
        if not self._trust_code:
            return "it is code, which runs only with --trust-code"
        if isinstance(settings, UnitTests):
            return None
        if any(value.has_failed for value in self._recorded(settings).values()):
            return "it failed in some stages, and might not fail in the same way again"
        try:
            return None if source_id(settings) == source else "its file has changed"
        except UserError:
            return "its file is not here"

    def _recorded(self, settings: Judge | GoldRule) -> dict[str, RewardValue]:
        if "scores" not in self.artifact.table_names:
            is_chosen = self.artifact.address.stage == "label"
            batch = Rollouts.read(self.artifact, "labels") if is_chosen else _rollouts(self.artifact)
            return dict(zip(batch.rollout_id, map(RewardValue, batch.label, batch.label_error), strict=True))
        column, sources = "label", ["judge"]
        if isinstance(settings, RewardSource):
            column, sources = settings.score_column, [settings.score_column]
        elif isinstance(settings, Verifier):  # A reward of its kind reports the errors of both.
            rewards = self.artifact.manifest.settings["rewards"]
            names = [each.get("name") for each in rewards if each["kind"] == settings.kind]
            sources = [settings.kind, *names]
        return stored_values(self.artifact, column, sources, getattr(settings, "per_step", False))

    def ask(
        self, grader: Grader, verifier: Verifier, outputs: Sequence[RewardInput], progress: TrainerState
    ) -> list[RewardValue]:
        """Call a function if it may run. Otherwise return the stored values, and note the reason."""
        if (obstacle := self._obstacle(grader, verifier)) is None:
            return self._with_logged(
                grader.settings, outputs, super().ask(grader, verifier, outputs, progress)
            )
        settings = grader.settings
        other = "unit_tests" if isinstance(settings, UnitTests) else "people"
        name = settings.model if isinstance(settings, LlmJudge) else getattr(settings, "path", other)
        self.not_run[name] = obstacle
        values = self._recorded(settings)
        return self._with_logged(settings, outputs, [values[output.rollout_id] for output in outputs])

    def _with_logged(
        self, settings: Judge, outputs: Sequence[RewardInput], values: list[RewardValue]
    ) -> list[RewardValue]:
        """Give the values what was logged with them. It may be a time, say, so it is never recomputed."""
        logged = stored_logged(self.artifact, getattr(settings, "score_column", None))
        pairs = zip(outputs, values, strict=True)
        return [value._replace(logged=logged.get(output.rollout_id)) for output, value in pairs]

    def by_gold(
        self, rule: GoldRule, verifier: Verifier, outputs: Sequence[RewardInput]
    ) -> list[RewardValue]:
        """Check the answers again, unless another version of the rules gave the stored verdicts."""
        if verifier.rules_version == RULES_VERSION:
            return super().by_gold(rule, verifier, outputs)
        values = self._recorded(rule)
        if any(value.number is not None for value in values.values()):
            self.not_run[rule.kind] = "another version of grpo-flow checked the answers"
            self.has_other_rules = True
        return [values[output.rollout_id] for output in outputs]
