"""Running a run's tools and environments in worker processes, and keeping what they return."""

from collections.abc import Sequence
from contextlib import closing
from typing import Any

from ...storage import UserError
from ...storage.files import hash_value
from ...storage.unfinished import UnfinishedWork
from ..config.sections.tools import PYTHON_TOOL
from ..config.toolset import Toolset
from ..data.tool_columns import Schemas
from ..rewards.functions.function_source import toolset_sources
from ..rewards.functions.user_function import checked_value, trl_arguments
from ..rewards.outputs import RewardInput, RewardValue, TrainerState
from ..rewards.problems import Problem
from ..rewards.sandbox.programs import require_working
from ..rewards.worker import START_SECONDS, Worker, WorkerError
from .protocols import Result, Start, StoredRewards, ToolCall
from .tool_host import Ended, Job

_HOST = "grpo_flow.grpo_stages.environments.tool_host"
_AGAIN = "Fix it, and run the same command again."


class ToolPool:
    """The `Tools` service.

    A stage that is done again, after a kill or a failure, gets the results that it already had. Those of an
    environment are kept only for a whole set of rollouts, since its state cannot be restored halfway.
    """

    def __init__(self, toolset: Toolset) -> None:
        self._toolset, self._seconds = toolset, toolset.limits.timeout_seconds
        self._worker = Worker(None, (f"{_HOST}:load", toolset))
        self._sources: dict[str, str] = {}
        self._set_key = ""
        self._places: dict[str, int] = {}  # The process of each rollout whose environment is alive.
        self._kept: dict[str, Any] = {}
        self.work: UnfinishedWork | None = None

    @property
    def max_rollouts(self) -> int | None:
        """The most rollouts that one set may have."""
        return self._toolset.limits.workers if self._toolset.environment else None

    def start(self) -> list[str]:
        """Load the user's code, again if it has changed. Return the rewards that need an environment."""
        if PYTHON_TOOL in self._toolset.tools:
            require_working(self._toolset.limits.python)
        if (sources := toolset_sources(self._toolset)) != self._sources:
            self._worker.stop()
            self._sources = sources
        try:
            self._reward_names: list[str] = self._worker.start()
        except WorkerError as error:
            raise UserError(f"Loading the tools and the environment {error}. {_AGAIN}") from error
        return self._reward_names

    def _stream(self, jobs: Sequence[Job]) -> Any:
        return closing(self._worker.stream(f"{_HOST}:run", jobs, seconds=START_SECONDS))

    def describe(self) -> tuple[dict[str, Schemas], bool]:
        """Return the tools of each environment by its name, and whether any of them has `get_reward`."""
        self.start()
        with self._stream([Job("describe", (), START_SECONDS)]) as arrivals:
            (reply,) = [reply for replies in arrivals for _, reply in replies]
        if problem := _problem_in(reply):
            raise UserError(
                f"Describing the tools {problem.text}. A tool needs type hints, and a docstring with "
                f"each argument under `Args:`. An environment is made without arguments. {_AGAIN}"
            )
        return reply

    def _run(self, jobs: Sequence[Job], names: Sequence[str], convert: Any) -> list[Any]:
        """Return `convert(index, reply)` for each job. That is kept under the job's name, as JSON."""
        keys = [hash_value([self._set_key, name]) for name in names]
        values = {key: self._kept[key] for key in keys if key in self._kept}
        work = None if self._toolset.environment else self.work
        values |= {key: found for key in keys if work and (found := work.find(key))}
        left = [index for index, key in enumerate(keys) if key not in values]
        if not left:
            return [values[key] for key in keys]
        try:
            with self._stream([jobs[index] for index in left]) as arrivals:
                for replies in arrivals:
                    new = {keys[left[place]]: convert(left[place], reply) for place, reply in replies}
                    values |= new
                    if work and new:
                        work.add(new)
        except WorkerError as error:
            raise UserError(
                f"The process that runs the tools {error}. Run the same command again."
            ) from error
        self._kept |= values
        return [values[key] for key in keys]

    def begin(self, policy_id: str, starts: Sequence[Start]) -> list[str | None]:
        """Begin a set of rollouts, and return what each one's environment adds to its prompt."""
        self.start()
        rollouts = [(start.rollout_id, start.seed) for start in starts]
        self._set_key = hash_value([policy_id, self._sources, rollouts])
        self._kept = dict((self.work and self.work.find(self._set_key)) or {})
        if not self._toolset.environment:
            return [None] * len(starts)
        self._places = {start.rollout_id: place for place, start in enumerate(starts)}

        def observation(index: int, reply: Any) -> str | None:
            if problem := _problem_in(reply):
                raise UserError(
                    f"The environment's reset {problem.text} for {starts[index].rollout_id}. {_AGAIN}"
                )
            return reply

        jobs = [Job("reset", (start,), self._seconds, place) for place, start in enumerate(starts)]
        return self._run(jobs, [start.rollout_id for start in starts], observation)

    def call(self, calls: Sequence[ToolCall]) -> list[Result]:
        """Make calls side by side. No two of them belong to the same rollout."""

        def result(index: int, reply: Any) -> Result:
            if (problem := _problem_in(reply)) is None:
                return reply
            is_lost = isinstance(reply, Ended) and self._places.pop(calls[index].rollout_id, None) is not None
            status: Any = "lost" if is_lost else "timeout" if problem.kind == "slow" else "error"
            return Result.failed(status, f"The tool {problem.text}.")

        is_ready = PYTHON_TOOL in self._toolset.tools
        jobs = [
            Job(
                "call",
                (call,),
                self._seconds,
                self._places.get(call.rollout_id),
                is_ready and call.name == PYTHON_TOOL,
            )
            for call in calls
        ]
        return [Result(*each) for each in self._run(jobs, list(map(repr, calls)), result)]

    def _rewards(self, name: str, outputs: Sequence[RewardInput], progress: TrainerState) -> list[Any]:
        function = self._toolset.functions.get(name)

        def value(index: int, reply: Any) -> tuple[float | None, str | None]:
            problem, output = _problem_in(reply), outputs[index]
            if isinstance(reply, Ended):
                del self._places[output.rollout_id]
            found = RewardValue(None, problem.text) if problem else checked_value(reply, output)
            if found.has_failed and (function is None or function.on_error == "stop"):
                raise UserError(
                    f"{function.path if function else name} {found.error} on {output.rollout_id}. {_AGAIN}"
                )
            return found.number, found.error

        seconds = function.timeout_seconds if function else self._seconds
        jobs = [
            Job(
                "reward",
                (name, trl_arguments([each], progress), progress.seed),
                seconds,
                self._places[each.rollout_id],
            )
            for each in outputs
        ]
        return self._run(jobs, [f"{each.rollout_id} {name}" for each in outputs], value)

    def finish(self, outputs: Sequence[RewardInput], progress: TrainerState) -> list[StoredRewards]:
        """End the set, and return the rewards that need each rollout's environment."""
        if "finished" not in self._kept:
            lost = dict.fromkeys(
                self._reward_names, (None, "could not run, as the environment's process had ended")
            )
            rewards: dict[str, dict[str, Any]] = {each.rollout_id: dict(lost) for each in outputs}
            for name in self._reward_names:
                alive = [each for each in outputs if each.rollout_id in self._places]
                for each, value in zip(alive, self._rewards(name, alive, progress), strict=True):
                    rewards[each.rollout_id][name] = value
            releases = [Job("release", (), self._seconds, place) for place in self._places.values()]
            self._run(releases, [f"{name} release" for name in self._places], lambda *_: None)
            self._kept["finished"] = [*rewards.values()]
            if self.work and self._toolset.environment:
                self.work.add({self._set_key: self._kept})
        return self._kept["finished"]

    def close(self) -> None:
        """Stop the worker and its processes. A later call starts new ones."""
        self._worker.stop()


def _problem_in(reply: Any) -> Problem | None:
    return reply.problem if isinstance(reply, Ended) else reply if isinstance(reply, Problem) else None
