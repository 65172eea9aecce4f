"""The user's tools, environments and rewards, as a worker loads and calls them. It follows TRL's rules."""

import inspect
from collections.abc import Awaitable, Callable, Mapping
from functools import cache, partial
from types import CodeType
from typing import Any

from ..config import Function
from ..config.toolset import Toolset
from ..data.tool_columns import Schemas
from ..rewards.concurrent_calls import event_loop
from ..rewards.functions.function_host import Plain, ignore, import_location, plain, seed_generators
from .protocols import ENVIRONMENT_REWARD, Result, Start, ToolCall
from .python_tool import python_tool

_module = cache(import_location)  # A reward and an environment from one file must share its classes.
INSTANCES = "environments"  # The argument in which TRL gives a reward function the instances.


def _named(path: str) -> Any:
    location, _, name = path.rpartition(":")
    if not hasattr(_module(location), name):
        raise LookupError(f"{location} has nothing named `{name}`")
    return getattr(_module(location), name)


def _settled(value: Any) -> Any:
    return event_loop().run_until_complete(value) if isinstance(value, Awaitable) else value


def _text(value: Any) -> str:
    """Return a result or an observation as text. TRL also takes a list of content blocks."""
    if isinstance(value, list) and value and all(isinstance(each, dict) and "type" in each for each in value):
        if any(each["type"] == "image" for each in value):
            raise TypeError("It returned an image, and only text can be trained on.")
        if all(each["type"] == "text" for each in value):
            value = "".join(each["text"] for each in value)
    return str(value).encode(errors="replace").decode()


def _mentions_instances(code: CodeType) -> bool:
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return INSTANCES in (*code.co_varnames, *code.co_consts) or any(map(_mentions_instances, inner))


def _needs_instance(function: Any) -> bool:
    """Say whether a reward function takes `environments`, by name or out of its keyword arguments."""
    function = inspect.unwrap(function.func if isinstance(function, partial) else function)
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    return code is not None and _mentions_instances(code)


def _methods(instance: Any) -> dict[str, Callable[..., Any]]:
    """Return an environment's tools. They are listed on its class, so that no property is evaluated."""
    names = (name for name, _ in inspect.getmembers(type(instance), inspect.isfunction))
    public = (name for name in names if not name.startswith("_") and name not in ("reset", "get_reward"))
    return {name: getattr(instance, name) for name in public}


class UserCode:
    """All of a run's tools, and the one instance of an environment that this process holds."""

    def __init__(self, toolset: Toolset) -> None:
        self._limit = toolset.limits.max_result_characters
        self._tools: dict[str, Callable[..., Any]] = {}
        for path in toolset.tools:
            found = _named(path) if ":" in path else python_tool(toolset.limits.python)
            for tool in found if isinstance(found, list | tuple) else [found]:
                if not inspect.isroutine(tool):
                    raise TypeError(f"{path} is no function, and no list of functions")
                if self._tools.setdefault(tool.__name__, tool) is not tool:
                    raise ValueError(f"two tools are named `{tool.__name__}`")
        made = _named(toolset.environment) if toolset.environment else {}
        self._factories = dict(made) if isinstance(made, Mapping) else {"": made}
        self._rewards: dict[str, tuple[Callable[..., Any], Function]] = {}
        for name, settings in toolset.functions.items():
            if _needs_instance(function := _named(f"{settings.location}:{settings.function_name}")):
                self._rewards[name] = function, settings
        self._instance: Any = None

    @property
    def reward_names(self) -> list[str]:
        """The rewards that need an environment's instance."""
        return [ENVIRONMENT_REWARD, *self._rewards] if self._factories else []

    def _new_instance(self, name: str) -> Any:
        instance = self._factories[name]()
        if not callable(getattr(instance, "reset", None)):
            raise TypeError(f"the environment {type(instance).__name__} has no method `reset`")
        return instance

    def describe(self) -> tuple[dict[str, Schemas], bool]:
        """Return the tools of each environment by its name, and whether any of them has `get_reward`."""
        from transformers.utils import get_json_schema

        instances = {name: self._new_instance(name) for name in self._factories}
        tools = {name: self._tools | _methods(each) for name, each in instances.items()} or {"": self._tools}
        schemas = {name: list(map(get_json_schema, own.values())) for name, own in tools.items()}
        return schemas, any(hasattr(each, "get_reward") for each in instances.values())

    def reset(self, start: Start) -> str | None:
        """Make a new instance, and return what it adds to the prompt."""
        seed_generators(start.seed)
        self._instance = None  # The old one is freed first.
        self._instance = self._new_instance(start.environment)
        observation = _settled(self._instance.reset(**start.row))
        return None if observation is None else _text(observation)

    def call(self, call: ToolCall) -> Result:
        """Call a tool. Whatever it raises becomes its result."""
        tool = (self._tools | _methods(self._instance)).get(call.name)
        if tool is None:
            return Result.failed("unknown_tool", f"Tool {call.name} not found.")
        if not isinstance(call.arguments, dict):
            return Result.failed("bad_arguments", "The arguments must be a JSON object.")
        seed_generators(call.seed)
        try:
            result = Result(_text(_settled(tool(**call.arguments))), "ok")
        except (Exception, SystemExit) as error:
            is_ours = isinstance(error, TypeError) and not (
                error.__traceback__ and error.__traceback__.tb_next
            )
            result = Result.failed("bad_arguments" if is_ours else "error", _text(error))
        return (
            result if len(result.text) <= self._limit else Result(result.text[: self._limit], "long_result")
        )

    def reward(self, name: str, arguments: dict[str, Any], seed: int) -> Plain:
        """Compute a reward that needs the instance. `arguments` are TRL's, for a batch of one."""
        seed_generators(seed)
        if name == ENVIRONMENT_REWARD:
            return plain(_settled(getattr(self._instance, "get_reward", lambda: None)()))
        function, settings = self._rewards[name]
        given = arguments | {INSTANCES: [self._instance], "log_extra": ignore, "log_metric": ignore}
        parameters = inspect.signature(function).parameters
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        given = {key: value for key, value in given.items() if takes_any or key in parameters}
        (value,) = _settled(function(**given | settings.kwargs))
        return plain(value)
