"""The code that runs inside a worker: it loads a user's function, and calls it as TRL or verl would."""

import asyncio
import importlib
import inspect
import random
import sys
from collections.abc import Awaitable, Callable, Iterable, Mapping
from functools import cache
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, Literal, NamedTuple

_function: Callable[..., Any]
_parameters: Mapping[str, inspect.Parameter]
_convention: Literal["trl", "verl", "verl batch"]
_VERL = ("data_source", "solution_str", "ground_truth", "extra_info")
_GIVEN = {  # The arguments that each convention passes. TRL's also passes the data's columns.
    "trl": ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric"),
    "verl": _VERL,
    "verl batch": tuple(f"{name}s" for name in _VERL),
}
_loop = cache(asyncio.new_event_loop)  # One loop is reused, since a function may keep a client bound to it.


class NotANumber(NamedTuple):
    """The text of a returned object that is not a number.

    The object itself is not sent, because the parent might not be able to unpickle it.
    """

    text: str


Plain = float | NotANumber | None


class _FreshLoader(SourceFileLoader):
    """A loader that ignores cached bytecode.

    The cache misses an edit that is made within the same second and keeps the file's size.
    """

    def get_code(self, fullname: str) -> CodeType:
        return self.source_to_code(self.get_data(self.path), self.path)


def _import_file(path: Path) -> ModuleType:
    """Import a Python file, under its name in its package if it has one, so it can import its neighbours."""
    root = next(folder for folder in path.parents if not (folder / "__init__.py").exists())
    sys.path[:0] = [str(root), str(path.parent)] if root != path.parent else [str(root)]
    name = ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
    if name in sys.modules:
        name = f"user_{name}"
    spec = spec_from_file_location(name, path, loader=_FreshLoader(name, str(path)))
    assert spec is not None and spec.loader is not None
    sys.modules[name] = module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def import_location(location: str) -> ModuleType:
    """Import a `.py` file, or a module that is installed or lies in the working folder."""
    if location.endswith(".py"):
        return _import_file(Path(location))
    sys.path.append(str(Path.cwd()))
    return importlib.import_module(location)


def load(location: str, name: str) -> list[str]:
    """Load the function `name` from a file or a module, and detect its calling convention.

    Returns the names of its required parameters that the convention does not supply, such as data columns.
    """
    global _function, _parameters, _convention
    module = import_location(location)
    if not callable(getattr(module, name, None)):
        found = [
            key for key, own in vars(module).items() if getattr(own, "__module__", "") == module.__name__
        ]
        raise LookupError(f"there is no function `{name}`, only: {', '.join(found) or 'none'}")
    _function = getattr(module, name)
    _parameters = inspect.signature(_function).parameters
    # A decorator may hide the signature, and then only the function's name shows the convention.
    is_verl = "solution_str" in _parameters or (name == "compute_score" and "completions" not in _parameters)
    _convention = "verl batch" if "solution_strs" in _parameters else "verl" if is_verl else "trl"
    named = (
        each for each in _parameters.values() if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
    )
    return [
        each.name for each in named if each.default is each.empty and each.name not in _GIVEN[_convention]
    ]


def _invoke(arguments: dict[str, Any], constants: dict[str, Any]) -> Any:
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in _parameters.values())
    return _function(
        **{key: value for key, value in arguments.items() if takes_any or key in _parameters} | constants
    )


def _awaited(results: list[Any]) -> list[Any]:
    async def settle(result: Any) -> Any:
        return await result if isinstance(result, Awaitable) else result

    async def settle_all() -> list[Any]:
        return await asyncio.gather(*map(settle, results))

    is_async = any(isinstance(result, Awaitable) for result in results)
    return _loop().run_until_complete(settle_all()) if is_async else results


def _plain(value: Any) -> Plain:
    if isinstance(value, dict) and "score" in value:  # A verl function may return more than the score.
        value = value["score"]
    try:
        if value is None or not isinstance(value, str | bytes):
            return None if value is None else float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        pass
    return NotANumber(repr(value)[:80])


def _ignore(*_: Any, **__: Any) -> None:
    """Do nothing. This is passed in place of TRL's logging callbacks."""


def call(
    trl: dict[str, Any], verl: dict[str, list[Any]], constants: dict[str, Any], seed: int
) -> list[Plain | list[Plain]] | NotANumber:
    """Seed the global random generators, and call the loaded function on a batch.

    `trl` and `verl` hold the batch's arguments in each convention, and `constants` the config's `kwargs`.
    Returns the function's values as plain data, or one `NotANumber` if it returned no sequence.
    """
    random.seed(seed)
    if "numpy" in sys.modules:
        sys.modules["numpy"].random.seed(seed % 2**32)
    if "torch" in sys.modules:
        sys.modules["torch"].manual_seed(seed)
    if _convention == "verl":
        rows = [dict(zip(verl, row, strict=True)) for row in zip(*verl.values(), strict=True)]
        result: Any = _awaited([_invoke(row, constants) for row in rows])
    elif _convention == "verl batch":
        (result,) = _awaited([_invoke({f"{key}s": values for key, values in verl.items()}, constants)])
    else:
        (result,) = _awaited([_invoke(trl | {"log_extra": _ignore, "log_metric": _ignore}, constants)])
    result = result.tolist() if hasattr(result, "tolist") else result
    if isinstance(result, str | bytes | dict) or not isinstance(result, Iterable):
        return NotANumber(repr(result)[:80])
    values = [value.tolist() if getattr(value, "ndim", 0) and "steps" in trl else value for value in result]
    return [
        list(map(_plain, value)) if isinstance(value, list | tuple) else _plain(value) for value in values
    ]
