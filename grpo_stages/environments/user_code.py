"""The user's tools, environments and rewards, as a worker loads and calls them. It follows TRL's rules."""

import inspect
import random
from collections.abc import Awaitable, Callable, Iterator, Mapping
from functools import cache, partial
from types import CodeType
from typing import Any

from ..config.inline import file_of
from ..config.toolset import Toolset
from ..core.seeds import derive_seed
from ..data.tool_columns import Schemas
from ..rewards.concurrent_calls import event_loop
from ..rewards.functions.function_host import Plain, ignore, import_location, plain, seed_generators
from ..rewards.functions.signatures import accepted_arguments, made, parameters_of
from .protocols import ENVIRONMENT_REWARD, Result, Start, ToolCall
from .python_tool import python_tool

_module = cache(import_location)  # A reward and an environment from one file must share its classes.
INSTANCES = "environments"  # The argument in which TRL gives a reward function the instances.


def _named(path: str) -> Any:
    location, name = file_of(path.rpartition(":")[0]), path.rpartition(":")[2]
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


def _words_in(code: CodeType) -> Iterator[Any]:
    yield from (*code.co_varnames, *code.co_names)
    for constant in code.co_consts:
        yield from _words_in(constant) if isinstance(constant, CodeType) else [constant]


def _needs_instance(function: Any, seen: set[int]) -> bool:
    """Say whether a reward function names `environments`, or wraps or calls a function that does."""
    if isinstance(function, partial):
        return _needs_instance(function.func, seen)
    function = inspect.unwrap(function)
    function = function if inspect.isroutine(function) else type(function).__call__
    if id(function) in seen or not hasattr(function, "__code__"):
        return False
    seen.add(id(function))
    words = list(_words_in(function.__code__))
    enclosed = [cell.cell_contents for cell in function.__closure__ or ()]
    called = [function.__globals__.get(word) for word in words if isinstance(word, str)]
    helpers = (each for each in (*enclosed, *called) if inspect.isfunction(each))
    return INSTANCES in words or any(_needs_instance(each, seen) for each in helpers)


def _seed(seed: int, *holders: Any) -> None:
    """Seed the global generators, and those that these modules and instances hold."""
    seed_generators(seed)
    for name, value in (item for holder in holders for item in getattr(holder, "__dict__", {}).items()):
        own, kind = derive_seed(seed, name) % 2**32, type(value)
        if isinstance(value, random.Random) or kind.__name__ == "RandomState":
            value.seed(own)
        elif kind.__name__ == "Generator" and kind.__module__.startswith("numpy"):
            value.bit_generator.state = type(value.bit_generator)(own).state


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
        named = _named(toolset.environment) if toolset.environment else {}
        self._factories = dict(named) if isinstance(named, Mapping) else {"": named}
        self._rewards: dict[str, tuple[Callable[..., Any], dict[str, Any]]] = {}
        for name, settings in toolset.functions.items():
            function, constants = made(
                _named(f"{settings.location}:{settings.function_name}"), settings.kwargs
            )
            if _needs_instance(function, set()):
                self._rewards[name] = function, constants
        paths = (*toolset.tools, toolset.environment or "")
        self._modules = [_module(file_of(path.rpartition(":")[0])) for path in paths if ":" in path]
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
        _seed(start.seed, *self._modules)
        self._instance = self._new_instance(start.environment)
        _seed(start.seed, self._instance)  # With the seed from its `__init__`, every task would be the same.
        observation = _settled(self._instance.reset(**start.row))
        return None if observation is None else _text(observation)

    def call(self, call: ToolCall) -> Result:
        """Call a tool. Whatever it raises becomes its result."""
        tool = (self._tools | _methods(self._instance)).get(call.name)
        if tool is None:
            return Result.failed("unknown_tool", f"Tool {call.name} not found.")
        if not isinstance(call.arguments, dict):
            return Result.failed("bad_arguments", "The arguments must be a JSON object.")
        _seed(call.seed, *self._modules)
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

    def release(self) -> None:
        """Drop the instance, so that its `__del__` can close what it has opened."""
        self._instance = None

    def reward(self, name: str, arguments: dict[str, Any], seed: int) -> Plain:
        """Compute a reward that needs the instance. `arguments` are TRL's, for a batch of one."""
        seed_generators(seed)
        if name == ENVIRONMENT_REWARD:
            return plain(_settled(getattr(self._instance, "get_reward", lambda: None)()))
        function, constants = self._rewards[name]
        given = arguments | {INSTANCES: [self._instance], "log_extra": ignore, "log_metric": ignore}
        (value,) = _settled(function(**accepted_arguments(given, parameters_of(function)) | constants))
        return plain(value)
