"""Finding the function that a name stands for, and its parameters, behind any factory or decorator."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

Parameters = Mapping[str, inspect.Parameter]
_OF_A_REWARD = {"prompts", "completions", "completion_ids", "environments", "solution_str", "solution_strs"}
_MAX_DECORATORS = 9
_ANY = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


def parameters_of(function: Any, depth: int = 0) -> Parameters:
    """Return a function's parameters. If it only passes them on to a function that it wraps, return those."""
    own = inspect.signature(function).parameters
    if own and all(each.kind in _ANY for each in own.values()) and depth < _MAX_DECORATORS:
        is_bare = len(own) == len(_ANY)  # With only `**kwargs`, it is no decorator's.
        held = (
            inspect.getclosurevars(function).nonlocals
            if inspect.isfunction(function)
            else getattr(function, "__dict__", {})
        )
        inner = [
            parameters_of(each, depth + 1)
            for each in held.values()
            if callable(each) and not inspect.isbuiltin(each) and not inspect.isclass(each)
        ]
        return next(
            (each for each in inner if each.keys() & _OF_A_REWARD),
            inner[0] if len(inner) == 1 and is_bare else own,
        )
    return own


def required_names(parameters: Parameters) -> list[str]:
    """Return the names that every call must give."""
    return [each.name for each in parameters.values() if each.kind not in _ANY and each.default is each.empty]


def accepted_arguments(arguments: dict[str, Any], parameters: Parameters) -> dict[str, Any]:
    """Leave out the arguments that a function does not take."""
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return {key: value for key, value in arguments.items() if takes_any or key in parameters}


def _returns_function(function: Any) -> bool:
    """Say whether a function defines one inside itself that takes rollouts."""
    inner = (
        each for each in getattr(getattr(function, "__code__", None), "co_consts", ()) if inspect.iscode(each)
    )
    return any(_OF_A_REWARD.intersection(each.co_varnames[: each.co_argcount]) for each in inner)


def made(found: Any, constants: dict[str, Any]) -> tuple[Callable[..., Any], dict[str, Any]]:
    """Return the reward function, and the config's `kwargs` that it takes.

    A class, or a function that takes nothing of a rollout, is a factory. It is called with the `kwargs`.
    """
    parameters = parameters_of(found)
    named = {name for name, each in parameters.items() if each.kind not in _ANY}
    # With `**kwargs` it could take rollouts, unless it defines a function that does.
    is_open = len(named) < len(parameters) and not _returns_function(found)
    takes_rollouts = named & _OF_A_REWARD or is_open or set(required_names(parameters)) - constants.keys()
    is_factory = inspect.isclass(found) or not takes_rollouts
    if is_factory and callable(function := found(**constants)):
        return function, {}
    return found, constants
