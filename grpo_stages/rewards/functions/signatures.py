"""Finding the function that a name stands for, and its parameters, behind any factory or decorator."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

Parameters = Mapping[str, inspect.Parameter]
_OF_A_REWARD = {"prompts", "completions", "completion_ids", "environments", "solution_str", "solution_strs"}
_ANY = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


def parameters_of(function: Any) -> Parameters:
    """Return a function's parameters. If it only passes them on to a function that it wraps, return those."""
    own = inspect.signature(function).parameters
    if own and all(each.kind in _ANY for each in own.values()) and inspect.isfunction(function):
        for wrapped in filter(inspect.isfunction, inspect.getclosurevars(function).nonlocals.values()):
            if wrapped is not function and (inner := parameters_of(wrapped)).keys() & _OF_A_REWARD:
                return inner
    return own


def required_names(parameters: Parameters) -> list[str]:
    """Return the names that every call must give."""
    return [each.name for each in parameters.values() if each.kind not in _ANY and each.default is each.empty]


def accepted_arguments(arguments: dict[str, Any], parameters: Parameters) -> dict[str, Any]:
    """Leave out the arguments that a function does not take."""
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return {key: value for key, value in arguments.items() if takes_any or key in parameters}


def made(found: Any, constants: dict[str, Any]) -> tuple[Callable[..., Any], dict[str, Any]]:
    """Return the reward function, and the config's `kwargs` that it takes.

    A class, or a function that takes nothing of a rollout, is a factory. It is called with the `kwargs`.
    """
    parameters = parameters_of(found)
    takes_rollouts = parameters.keys() & _OF_A_REWARD or any(
        each.kind in _ANY for each in parameters.values()
    )
    is_factory = inspect.isclass(found) or not (
        takes_rollouts or set(required_names(parameters)) - constants.keys()
    )
    if is_factory and callable(function := found(**constants)):
        return function, {}
    return found, constants
