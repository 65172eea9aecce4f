"""Putting rollouts before the verifier, for the stages that do."""

import logging
from collections.abc import Sequence

from ....storage.artifact import Row
from ...core.prompts import stored_prompt
from ...data.prompt_table import PromptTable
from ...rewards.functions.user_function import RewardValue, TrainerState
from ...rewards.outputs import RewardInput
from ...rewards.verifier import Verifier
from ..stage import StageContext

log = logging.getLogger("grpo_flow")

RIGHT_FROM = 0.5
# A function is known by its name and its file's hash, not by where the file is or by its limits.
FUNCTION_LOCATIONS = {"path": True, "timeout_seconds": True, "memory_mb": True}
VERIFIER_LOCATIONS = {"verifier": {"judge": FUNCTION_LOCATIONS}}


def outputs_of(rollouts: Sequence[Row], prompts: PromptTable) -> list[RewardInput]:
    by_id = prompts.by_id(row["prompt_id"] for row in rollouts)
    return [
        RewardInput(
            rollout_id=row["rollout_id"],
            prompt=stored_prompt(prompt := by_id[row["prompt_id"]]),
            gold=prompt["answer"],
            columns=prompts.columns(prompt),
            text=row["completion"],
            ids=row["completion_ids"],
            finished=row["finish_reason"] == "stop",
            opens_think=row["opens_think"],
        )
        for row in rollouts
    ]


def report_errors(source: str, outputs: Sequence[RewardInput], values: Sequence[RewardValue]) -> list[Row]:
    errors = [
        {"rollout_id": output.rollout_id, "source": source, "error": value.error}
        for output, value in zip(outputs, values, strict=True)
        if value.error
    ]
    if errors:
        first = errors[0]
        log.warning(
            "%s failed on %d rollout(s). On %s it %s.",
            source,
            len(errors),
            first["rollout_id"],
            first["error"],
        )
    return errors


def with_labels(rollouts: Sequence[Row], labels: Sequence[RewardValue]) -> list[Row]:
    return [
        row
        | {"label": label, "correct": None if label is None else label >= RIGHT_FROM, "label_error": error}
        for row, (label, error, _) in zip(rollouts, labels, strict=True)
    ]


def judge(
    context: StageContext, rollouts: Sequence[Row], prompts: PromptTable, verifier: Verifier
) -> list[Row]:
    """Rollouts from outside the steps, with the verifier's `label` and `correct`."""
    outputs = outputs_of(rollouts, prompts)
    progress = TrainerState(
        context.seed, context.address.round * verifier.steps_per_round, context.runtime.planned_steps
    )
    labels = context.resident.scorer.labels(verifier, outputs, progress)
    report_errors(verifier.kind, outputs, labels)
    return with_labels(rollouts, labels)
