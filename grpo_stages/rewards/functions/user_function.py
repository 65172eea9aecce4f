"""Calling a user's function on a batch of rollouts, and finding the rollout that caused a failure."""

import math
from collections.abc import Iterable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

from ....storage import UserError
from ...config import Function
from ..math.extraction import reference_answer
from ..outputs import RewardInput
from ..worker import Worker, WorkerError
from .function_host import NotANumber, Plain

_HOST = "grpo_flow.grpo_stages.rewards.functions.function_host"


class RewardValue(NamedTuple):
    """What one reward source gives one rollout: a number, an error, both or neither."""

    number: float | None  # None where the function does not apply, or failed.
    error: str | None = None
    steps: tuple[float | None, ...] | None = None  # Each reasoning step's reward, if the source has them.

    @classmethod
    def of_steps(cls, steps: Sequence[float | None]) -> "RewardValue":
        """Build a value from step rewards. The rollout gets the lowest, ignoring None and NaN."""
        known = tuple(None if step is None or math.isnan(step) else step for step in steps)
        return cls(min((step for step in known if step is not None), default=None), None, known)


NAN = RewardValue(None, "returned NaN")  # It counts as an error, but is otherwise taken as None, as in TRL.


class TrainerState(NamedTuple):
    """The seed for a function's call, and the step counts that a TRL function gets as `trainer_state`."""

    seed: int
    global_step: int
    max_steps: int


def _trl_arguments(outputs: Sequence[RewardInput], progress: TrainerState) -> dict[str, Any]:
    names = dict.fromkeys(name for output in outputs for name in output.columns)
    columns = {name: [each.columns.get(name) for each in outputs] for name in names if name != "completion"}
    return columns | {
        "prompts": [output.prompt for output in outputs],
        "completions": [
            output.text if isinstance(output.prompt, str) else [{"role": "assistant", "content": output.text}]
            for output in outputs
        ],
        "completion_ids": [output.ids for output in outputs],
        **({"steps": [output.steps for output in outputs]} if outputs[0].steps else {}),
        "trainer_state": SimpleNamespace(global_step=progress.global_step, max_steps=progress.max_steps),
    }


def _verl_arguments(outputs: Sequence[RewardInput]) -> dict[str, list[Any]]:
    def ground_truth(output: RewardInput) -> Any:
        layout = output.columns.get("reward_model")
        if isinstance(layout, dict):
            return layout.get("ground_truth")
        is_worked = output.answer is not None and ("####" in output.answer or "\\boxed" in output.answer)
        return reference_answer(output.answer) if is_worked else output.answer

    return {
        "data_source": [output.columns.get("data_source") for output in outputs],
        "solution_str": [output.text for output in outputs],
        "ground_truth": [ground_truth(output) for output in outputs],
        "extra_info": [output.columns.get("extra_info", output.columns) for output in outputs],
    }


def _checked(value: Plain | list[Plain], output: RewardInput) -> RewardValue:
    """Check a returned value. Artifacts store the errors' words for audits to compare, so keep them."""
    if output.steps and value is not None:
        if not isinstance(value, list) or len(value) != len(output.steps):
            return RewardValue(
                None, f"returned no list with a reward for each of the {len(output.steps)} steps"
            )
        steps = [_checked(step, output._replace(steps=None)) for step in value]
        return next(
            (step for step in steps if step.error), RewardValue.of_steps([step.number for step in steps])
        )
    if isinstance(value, list):
        return RewardValue(
            None, "returned a list for one output, which is not a number (step rewards need `per_step: true`)"
        )
    if isinstance(value, NotANumber):
        return RewardValue(None, f"returned {value.text}, which is not a number")
    if value is not None and math.isinf(value):
        return RewardValue(None, f"returned {value}, which is not finite")
    return RewardValue(value)


class UserFunction:
    """A user's reward function or judge, which runs in a worker process of its own."""

    def __init__(self, settings: Function) -> None:
        self._settings = settings
        self._worker = Worker(
            settings.memory_mb, (f"{_HOST}:load", settings.location, settings.function_name)
        )

    def start(self) -> set[str]:
        """Load the function unless it is loaded, and return the data columns that it requires."""
        try:
            given = {"steps"} if getattr(self._settings, "per_step", False) else set()
            return set(self._worker.start()) - given - set(self._settings.kwargs)
        except WorkerError as error:
            raise UserError(f"Loading {self._settings.path} {error}. Fix it and run again.") from error

    def _failure(self, problem: str) -> UserError:
        limits = ", or raise its `timeout_seconds` or `memory_mb`," if "more than" in problem else ""
        return UserError(
            f"The function {self._settings.path} {problem}.\n"
            f"Fix it{limits} and run the same command again: no committed rollout is lost. "
            "With `on_error: skip`, a rollout on which it fails is left unscored."
        )

    def _call(self, outputs: Sequence[RewardInput], progress: TrainerState) -> list[RewardValue]:
        self.start()
        arguments = _trl_arguments(outputs, progress), _verl_arguments(outputs), self._settings.kwargs
        values = self._worker.call(
            f"{_HOST}:call", *arguments, progress.seed, seconds=self._settings.timeout_seconds
        )
        if isinstance(values, NotANumber) or len(values) != len(outputs):
            returned = values.text if isinstance(values, NotANumber) else f"{len(values)} values"
            raise UserError(
                f"The function {self._settings.path} returned {returned} for the {len(outputs)} rollouts "
                f"from {outputs[0].rollout_id} on. Make it return a list with one number, or None, for each "
                "completion, and run the same command again: no committed rollout is lost."
            )
        return list(map(_checked, values, outputs))

    def _one_by_one(self, outputs: Sequence[RewardInput], progress: TrainerState) -> Iterator[RewardValue]:
        for output in outputs:
            try:
                yield from self._call([output], progress)
            except WorkerError as error:
                yield RewardValue(None, str(error))

    def __call__(self, outputs: Sequence[RewardInput], progress: TrainerState) -> list[RewardValue]:
        """Return a value for each rollout.

        If the call on the whole batch fails, the function is called on each rollout alone. With `on_error:
        stop`, a failure raises `UserError`. Otherwise it is returned in that rollout's value.
        """
        batch_error = None
        try:
            results: Iterable[RewardValue] = self._call(outputs, progress) if outputs else []
        except WorkerError as error:
            batch_error, results = error, self._one_by_one(outputs, progress)
        values = []
        for output, value in zip(outputs, results, strict=True):
            if value.error and self._settings.on_error == "stop":
                raise self._failure(f"{value.error} on rollout {output.rollout_id}: {output.text[:200]!r}")
            is_nan = value.number is not None and math.isnan(value.number)
            values.append(NAN if is_nan else value)
        if batch_error and self._settings.on_error == "stop":
            raise self._failure(
                f"{batch_error} on the {len(outputs)} rollouts from {outputs[0].rollout_id} on, "
                "though on none alone"
            )
        return values

    def close(self) -> None:
        """Stop the function's worker process. A later call starts a new one."""
        self._worker.stop()
