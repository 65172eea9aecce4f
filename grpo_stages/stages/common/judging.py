"""Labelling rollouts with the verifier."""

import json
from collections.abc import Sequence

from ....storage import Row
from ...core.conversations import Conversation
from ...core.log import log
from ...core.prompts import stored_prompt
from ...core.rollouts import Rollouts
from ...data.prompt_table import PromptTable
from ...rewards.outputs import RewardInput, RewardValue, TrainerState
from ...rewards.verifier import Verifier
from ..stage import StageContext

RIGHT_FROM = 0.5
# A function is identified by its name and its file's hash, not by where the file is or by its limits.
FUNCTION_LOCATIONS = dict.fromkeys(
    (
        "path",
        "timeout_seconds",
        "memory_mb",
        "retry_seconds",
        "max_concurrency",
        "base_url",
        "api_key_env",
        "sandbox",
    ),
    True,
)
VERIFIER_LOCATIONS = {"verifier": {"judge": FUNCTION_LOCATIONS}}


def _conversation(batch: Rollouts, index: int) -> Conversation | None:
    if (messages := batch.messages[index]) is None:
        return None
    return Conversation(
        messages=json.loads(messages),
        observation=batch.observation[index],
        reply=batch.reply[index] or "",
        sampled_tokens=sum(batch.loss_mask[index] or ()),
        rewards=json.loads(batch.environment_rewards[index] or "{}"),
    )


def reward_inputs(batch: Rollouts, prompts: PromptTable) -> list[RewardInput]:
    """Put each rollout together with its prompt's row."""
    rows = prompts.by_id(batch.prompt_id)
    return [
        RewardInput(
            rollout_id=batch.rollout_id[index],
            prompt=stored_prompt(rows[prompt_id]),
            answer=rows[prompt_id]["answer"],
            columns=prompts.columns(rows[prompt_id]),
            text=batch.completion[index],
            ids=batch.completion_ids[index],
            finished=batch.finish_reason[index] == "stop",
            opens_think=batch.opens_think[index],
            conversation=_conversation(batch, index),
            prompt_id=prompt_id,
        )
        for index, prompt_id in enumerate(batch.prompt_id)
    ]


def trainer_state(context: StageContext, steps_done: int) -> TrainerState:
    """Return how far the run has come, for the user's functions."""
    epochs_per_step = context.runtime.prompts_per_step / context.pinned.train_size
    return TrainerState(context.seed, steps_done, context.runtime.planned_steps, epochs_per_step)


def report_errors(source: str, outputs: Sequence[RewardInput], values: Sequence[RewardValue]) -> list[Row]:
    """Return a row for each rollout on which this reward source failed, and log one warning for them all."""
    errors = [
        {"rollout_id": output.rollout_id, "source": source, "error": value.error}
        for output, value in zip(outputs, values, strict=True)
        if value.error
    ]
    if errors:
        first = f"On {errors[0]['rollout_id']} it {errors[0]['error']}."
        log.warning("%s failed on %d rollout(s). %s", source, len(errors), first)
    return errors


def set_labels(batch: Rollouts, labels: Sequence[RewardValue], verifier: Verifier) -> None:
    """Set the batch's `label`, `correct` and `label_error` from the verifier's values."""
    batch.label = [label.number for label in labels]
    batch.correct = [
        None if label is None or verifier.ranks else label >= RIGHT_FROM for label in batch.label
    ]
    batch.label_error = [label.error for label in labels]


def judge(
    context: StageContext, batch: Rollouts, prompts: PromptTable, verifier: Verifier
) -> list[RewardValue]:
    """Set and return the labels of rollouts that no `score` stage sees, such as those of an evaluation."""
    inputs = reward_inputs(batch, prompts)
    steps_done = context.steps_done(verifier.steps_per_round)
    labels = context.scorer.labels(verifier, inputs, trainer_state(context, steps_done))
    report_errors(verifier.kind, inputs, labels)
    set_labels(batch, labels, verifier)
    return labels
