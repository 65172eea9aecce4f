"""A language model as a judge or a reward."""

from collections.abc import Generator, Sequence
from contextlib import closing
from typing import Any

from ....storage import UserError, first_line
from ...config import LlmJudge
from ..caller import Call, Caller, Reply, Request
from ..outputs import RewardInput, RewardValue, by_group
from ..problems import Problem
from ..worker import WorkerError
from .llm_host import Answer
from .llm_messages import read_reply, request_body

_HOST = "grpo_flow.grpo_stages.rewards.judges.llm_host"


def _reply(answer: Answer | Problem, count: int) -> Reply:
    if isinstance(answer, Problem):
        return Reply(answer)
    tokens = answer.input_tokens, answer.output_tokens
    try:
        grades, reason = read_reply(answer.text, count)
    except (ValueError, RecursionError) as error:
        why = "it was cut off, so raise `options.max_tokens`" if answer.finish_reason == "length" else None
        text = f"replied {answer.text[:100]!r}, which cannot be used ({why or first_line(error)})"
        return Reply(Problem(text, "unusable"), None, *tokens)
    return Reply(list(map(RewardValue, grades)), reason, *tokens)


class LanguageModel(Caller):
    """Asks a model behind an OpenAI-compatible endpoint for grades."""

    def __init__(self, settings: LlmJudge) -> None:
        set_up = f"{_HOST}:connect", settings.base_url, settings.api_key_env
        super().__init__(f"The judge {settings.model} at {settings.base_url}", settings, set_up)
        self._settings = settings

    def start(self) -> set[str]:
        """Start the worker with its client, unless it is running. It requires no data column."""
        try:
            self._worker.start()
        except WorkerError as error:
            raise UserError(f"Making the client for {self._settings.base_url} {error}.") from error
        return set()

    def first_calls(self, outputs: Sequence[RewardInput], request: Request) -> list[Call]:
        """Return a call for each group if the model ranks, and otherwise for each rollout."""
        return by_group(outputs) if self._settings.ranks else [[output] for output in outputs]

    def calls_at_once(self, request: Request) -> int:
        """Return how many requests are under way together."""
        return self._concurrency(request)

    def attempt(self, calls: list[Call], request: Request) -> Generator[tuple[int, Reply], None, None]:
        """Make each call once, and yield its index and its reply as that arrives."""
        judge = self._settings

        def arguments(indices: list[int]) -> tuple[Any, ...]:
            bodies = [request_body(judge, calls[index]) for index in indices]
            return judge.model, judge.options, bodies, self._concurrency(request)

        with closing(self._side_by_side(len(calls), f"{_HOST}:ask_each", arguments)) as answers:
            for index, answer in answers:
                yield index, _reply(answer, len(calls[index]))
