"""The worker processes of the answer checker, the functions and the judges, which outlive the stages."""

import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from ..config import Function, LlmJudge
from .caller import Caller
from .functions.user_function import UserFunction
from .judges.llm import LanguageModel
from .math.checker import AnswerChecker


class Graders:
    """Keeps the workers alive between steps. Stages that run at the same time take turns at each one."""

    def __init__(self) -> None:
        self.checker = AnswerChecker()
        self._callers: dict[str, tuple[str | None, Caller]] = {}
        self._locks: dict[str, threading.RLock] = defaultdict(threading.RLock)

    @contextmanager
    def turn_at(self, name: str) -> Iterator[None]:
        """Be the only stage that uses the thing of this name during the block."""
        with self._locks[name]:
            yield

    def caller(self, settings: Function | LlmJudge, source: str | None) -> Caller:
        """Return what makes the calls of a function or a language model. `source` is a function's id.

        A function is loaded again if its file has changed, so that the recorded hash is that of the code
        that ran.
        """
        key = settings.model_dump_json()
        if key in self._callers and self._callers[key][0] != source:
            self._callers.pop(key)[1].close()
        if key not in self._callers:
            made = UserFunction(settings) if isinstance(settings, Function) else LanguageModel(settings)
            self._callers[key] = source, made
        return self._callers[key][1]

    def close(self) -> None:
        """Stop every worker process. A later call starts the one that it needs."""
        self.checker.close()
        while self._callers:
            self._callers.popitem()[1][1].close()
