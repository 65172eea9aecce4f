"""A user's function: the arguments that it gets for a batch of rollouts, and what it may return."""

import math
from collections.abc import Generator, Sequence
from contextlib import closing
from itertools import groupby
from types import SimpleNamespace
from typing import Any

from ....storage import UserError
from ...config import Function
from ...core.conversations import with_observation
from ...core.prompts import Prompt
from ..caller import Call, Caller, Reply, Request
from ..math.references import accepted, reference_answer
from ..outputs import NAN, RewardInput, RewardValue, TrainerState, by_group
from ..problems import Problem
from ..worker import WorkerError
from .function_host import ExtraInfo, NotANumber, Plain, Returned

_HOST = "grpo_flow.grpo_stages.rewards.functions.function_host"


def _completion(output: RewardInput) -> Prompt:
    if output.conversation:
        return output.conversation.messages
    return output.text if isinstance(output.prompt, str) else [{"role": "assistant", "content": output.text}]


def _trainer_state(progress: TrainerState) -> SimpleNamespace:
    """Return the fields of transformers' `TrainerState`. Those with no meaning here keep their defaults."""
    return SimpleNamespace(
        global_step=progress.global_step,
        max_steps=progress.max_steps,
        epoch=progress.global_step * progress.epochs_per_step,
        num_train_epochs=math.ceil(round(progress.max_steps * progress.epochs_per_step, 9)),
        log_history=[],
        **dict.fromkeys(("logging_steps", "eval_steps", "save_steps"), 1),
        **dict.fromkeys(("num_input_tokens_seen", "total_flos"), 0),
        **dict.fromkeys(("is_local_process_zero", "is_world_process_zero"), True),
        **dict.fromkeys(("train_batch_size", "best_metric", "best_global_step", "best_model_checkpoint")),
        **dict.fromkeys(("trial_name", "trial_params", "stateful_callbacks")),
        is_hyper_param_search=False,
    )


def trl_arguments(outputs: Sequence[RewardInput], progress: TrainerState) -> dict[str, Any]:
    """Return the arguments that TRL gives a reward function."""
    names = dict.fromkeys(name for output in outputs for name in output.columns)
    columns = {name: [each.columns.get(name) for each in outputs] for name in names if name != "completion"}
    return columns | {
        "prompts": [
            with_observation(each.prompt, each.conversation.observation) if each.conversation else each.prompt
            for each in outputs
        ],
        "completions": list(map(_completion, outputs)),
        "completion_ids": [output.ids for output in outputs],
        **({"steps": [output.steps for output in outputs]} if outputs[0].steps else {}),
        "trainer_state": _trainer_state(progress),
    }


def _verl_arguments(outputs: Sequence[RewardInput]) -> dict[str, list[Any]]:
    def ground_truth(output: RewardInput) -> Any:
        layout = output.columns.get("reward_model")
        if isinstance(layout, dict):
            return layout.get("ground_truth")
        if output.answer and len(several := accepted(output.answer)) > 1:
            return several
        is_worked = output.answer is not None and ("####" in output.answer or "\\boxed" in output.answer)
        return reference_answer(output.answer) if is_worked else output.answer

    def extra_info(output: RewardInput) -> Any:
        own = output.columns.get("extra_info", output.columns) or {}
        if not isinstance(own, dict):
            return own
        if output.conversation is None:
            return ExtraInfo(own)
        # As in verl, the prompt and each run of results are turns too.
        runs = groupby(each["role"] for each in output.conversation.messages)
        return ExtraInfo(own, num_turns=1 + len(list(runs)))

    return {
        "data_source": [output.columns.get("data_source") for output in outputs],
        "solution_str": [output.text for output in outputs],
        "ground_truth": [ground_truth(output) for output in outputs],
        "extra_info": list(map(extra_info, outputs)),
    }


def checked_value(value: Plain | list[Plain], output: RewardInput) -> RewardValue:
    """Check a returned value. Artifacts store the errors' words for audits to compare, so keep them."""
    if output.steps and value is not None:
        if not isinstance(value, list) or len(value) != len(output.steps):
            return RewardValue(
                None, f"returned no list with a reward for each of the {len(output.steps)} steps"
            )
        steps = [checked_value(step, output._replace(steps=None)) for step in value]
        failed = (step for step in steps if step.has_failed)
        return next(failed, RewardValue.of_steps([step.number for step in steps]))
    if isinstance(value, list):
        return RewardValue(
            None, "returned a list for one output, which is not a number (step rewards need `per_step: true`)"
        )
    if isinstance(value, NotANumber):
        return RewardValue(None, f"returned {value.text}, which is not a number")
    if value is not None and math.isinf(value):
        return RewardValue(None, f"returned {value}, which is not finite")
    return NAN if value is not None and math.isnan(value) else RewardValue(value)


def _with_logged(returned: Returned, output: RewardInput) -> RewardValue:
    return checked_value(returned[0], output)._replace(logged=returned[1] or None)


class UserFunction(Caller):
    """A user's reward function or judge."""

    def __init__(self, settings: Function) -> None:
        set_up = f"{_HOST}:load", settings.location, settings.function_name, settings.kwargs
        super().__init__(f"The function {settings.path}", settings, set_up)
        self._settings = settings
        self._takes_one = False  # It is called on each rollout alone, as verl does.

    def start(self) -> set[str]:
        """Load the function unless it is loaded, and return the data columns that it requires."""
        try:
            required, self._takes_one = self._worker.start()
        except WorkerError as error:
            raise UserError(f"Loading {self._settings.path} {error}. Fix it and run again.") from error
        given = {"steps"} if getattr(self._settings, "per_step", False) else set()
        return set(required) - given - set(self._settings.kwargs)

    def first_calls(self, outputs: Sequence[RewardInput], request: Request) -> list[Call]:
        """Return one call for each rollout, or else as few calls as the limits allow."""
        self.start()
        if self._takes_one:
            return [[output] for output in outputs]
        size = min(self._settings.max_concurrency or len(outputs), request.call_size or len(outputs))
        if size >= len(outputs) and not self.splits_at_once:
            return [list(outputs)]
        calls: list[Call] = []
        for group in by_group(outputs):
            if calls and len(calls[-1]) + len(group) <= size and not self.splits_at_once:
                calls[-1] += group
            elif self._settings.ranks:
                calls.append(group)
            else:
                calls += [group[start : start + size] for start in range(0, len(group), size)]
        return calls

    def _on_batch(self, call: Call, progress: TrainerState) -> list[RewardValue] | Problem:
        self.start()
        arguments = trl_arguments(call, progress), _verl_arguments(call)
        try:
            values = self._worker.call(
                f"{_HOST}:call_on_batch", *arguments, progress.seed, seconds=self._settings.timeout_seconds
            )
        except WorkerError as error:
            return error.problem
        if isinstance(values, NotANumber) or len(values) != len(call):
            returned = values.text if isinstance(values, NotANumber) else f"{len(values)} values"
            return Problem(
                f"returned {returned} for the {len(call)} rollouts from {call[0].rollout_id} on. Make it "
                "return a list with one number, or None, for each completion, and run the same command "
                "again: no rollout is lost.",
                "refused",
            )
        return list(map(_with_logged, values, call))

    def attempt(self, calls: list[Call], request: Request) -> Generator[tuple[int, Reply], None, None]:
        """Make each call once, and yield its index and its reply as that arrives."""
        if not self._takes_one:
            for index, call in enumerate(calls):
                yield index, Reply(self._on_batch(call, request.progress))
            return
        limit = self._concurrency(request)

        def arguments(indices: list[int]) -> tuple[Any, ...]:
            verl = _verl_arguments([calls[index][0] for index in indices])
            return verl, request.progress.seed, bool(calls[0][0].steps), limit

        with closing(self._side_by_side(len(calls), f"{_HOST}:call_on_each", arguments)) as results:
            for index, value in results:
                yield (
                    index,
                    Reply(value if isinstance(value, Problem) else [_with_logged(value, calls[index][0])]),
                )
