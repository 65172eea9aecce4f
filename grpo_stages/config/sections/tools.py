"""The settings for tools that the policy may call, and for environments."""

from typing import Annotated

from pydantic import Field

from ..fields import Count, Location, MayChange, Positive, Section
from ..paths import AS_PATH, function_path
from .sandbox import CodeLimits

PYTHON_TOOL = "python"
_NAMED = r".+\.py:\w+|[\w.]+:\w+"
ToolPath = Annotated[str, Field(pattern=f"^({_NAMED}|{PYTHON_TOOL})$"), AS_PATH, Location(function_path)]
EnvironmentPath = Annotated[str, Field(pattern=f"^({_NAMED})$"), AS_PATH, Location(function_path)]


class ToolCalls(Section):
    """How tools and environments are run. See docs/reference/tools.md."""

    timeout_seconds: MayChange[Annotated[Positive, Field(le=86400)]] = 30.0
    """The most time that one call of a tool, of `reset` or of `get_reward` may take."""
    max_result_characters: Count = 10_000
    """The most characters in a tool's result. A longer result ends the rollout, with the `finish_reason`
    `long_result`."""
    workers: MayChange[Count] = 256
    """The most processes that run calls at once. With an environment, each rollout has one to itself, so a
    larger batch is sampled in parts."""
    memory_mb: MayChange[Annotated[int, Field(ge=128)]] = 4096
    """The most memory that one of those processes may use."""
    python: CodeLimits = CodeLimits()
    """The limits of the ready-made `python` tool."""
