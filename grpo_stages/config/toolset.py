"""All that a worker needs to run a config's tools and its environment."""

from typing import Self

from .fields import Section
from .root import Config
from .sections.judges import Function
from .sections.rewards import FunctionReward
from .sections.tools import ToolCalls

JUDGE_KEY = "the judge"  # No score column can have this name.


class Toolset(Section):
    """The tools, the environment, and the functions that may need the environment's instance."""

    tools: tuple[str, ...]
    environment: str | None
    limits: ToolCalls = ToolCalls()
    functions: dict[str, Function] = {}  # By score column. # noqa: RUF012

    @classmethod
    def of(cls, config: Config) -> Self | None:
        """Take these settings from a config. Return None if it has neither tools nor an environment."""
        if not config.has_tools:
            return None
        functions: dict[str, Function] = {}
        if config.environment:
            functions = {
                r.score_column: Function.pick(r) for r in config.rewards if isinstance(r, FunctionReward)
            }
            if isinstance(config.judge, Function):
                functions[JUDGE_KEY] = config.judge
        return cls.pick(config, limits=config.tool_calls, functions=functions)
