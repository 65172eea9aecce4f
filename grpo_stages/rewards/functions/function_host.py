"""The code that runs inside a worker: it loads a user's function, and calls it as TRL or verl would."""

import importlib
import random
import sys
from collections.abc import Awaitable, Callable, Iterable, Iterator
from functools import partial
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, Literal, NamedTuple

from ..concurrent_calls import as_they_finish, event_loop
from ..problems import Problem
from .signatures import Parameters, accepted_arguments, made, parameters_of, required_names

_function: Callable[..., Any]
_parameters: Parameters
_constants: dict[str, Any]  # The config's `kwargs`.
_convention: Literal["trl", "verl", "verl batch"]
_VERL = ("data_source", "solution_str", "ground_truth", "extra_info")
_GIVEN = {  # The arguments that each convention passes. TRL's also passes the data's columns.
    "trl": ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric"),
    "verl": _VERL,
    "verl batch": tuple(f"{name}s" for name in _VERL),
}


class NotANumber(NamedTuple):
    """The text of a returned object that is not a number.

    The object itself is not sent, because the parent might not be able to unpickle it.
    """

    text: str


class ExtraInfo(dict[str, Any]):
    """verl's `extra_info`. It holds only the row's own keys, but also answers for those that verl adds."""

    def __missing__(self, key: str) -> Any:
        return {"num_turns": None, "rollout_reward_scores": {}}[key]


Plain = float | NotANumber | None
Logged = dict[str, float | str | None]  # What a function reports about one rollout, besides its reward.
Returned = tuple[Plain | list[Plain], Logged]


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


def load(location: str, name: str, constants: dict[str, Any]) -> tuple[list[str], bool]:
    """Load the function `name` from a file or a module, and detect its calling convention.

    Returns the names of its required parameters that the convention does not supply, such as data columns,
    and whether it is called on each rollout alone.
    """
    global _function, _parameters, _constants, _convention
    module = import_location(location)
    if not callable(getattr(module, name, None)):
        found = [
            key for key, own in vars(module).items() if getattr(own, "__module__", "") == module.__name__
        ]
        raise LookupError(f"there is no function `{name}`, only: {', '.join(found) or 'none'}")
    _function, _constants = made(getattr(module, name), constants)
    _parameters = parameters_of(_function)
    # A decorator may hide the signature, and then only the function's name shows the convention.
    is_verl = "solution_str" in _parameters or (name == "compute_score" and "completions" not in _parameters)
    _convention = "verl batch" if "solution_strs" in _parameters else "verl" if is_verl else "trl"
    required = required_names(_parameters)
    return [name for name in required if name not in _GIVEN[_convention]], _convention == "verl"


def _invoke(arguments: dict[str, Any]) -> Any:
    return _function(**accepted_arguments(arguments, _parameters) | _constants)


def plain(value: Any) -> Plain:
    """Return what a function gave for one rollout as plain data."""
    if isinstance(value, dict) and "score" in value:  # A verl function may return more than the score.
        value = value["score"]
    try:
        if value is None or not isinstance(value, str | bytes):
            return None if value is None else float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        pass
    return NotANumber(repr(value)[:80])


def ignore(*_: Any, **__: Any) -> None:
    """Do nothing. This is passed in place of TRL's logging callbacks."""


def seed_generators(seed: int) -> None:
    """Seed the global random generators of Python, and of NumPy and torch if they are imported."""
    random.seed(seed)
    if "numpy" in sys.modules:
        sys.modules["numpy"].random.seed(seed % 2**32)
    if "torch" in sys.modules:
        sys.modules["torch"].manual_seed(seed)


def _loggable(value: Any) -> float | str | None:
    number = plain(value) if not isinstance(value, dict) else NotANumber("")
    return str(value).encode(errors="replace").decode() if isinstance(number, NotANumber) else number


def _returned(value: Any, has_steps: bool) -> Returned:
    others = value.items() if isinstance(value, dict) and "score" in value else ()
    logged = {str(key): _loggable(each) for key, each in others if key != "score"}
    value = value.tolist() if has_steps and hasattr(value, "tolist") else value
    return list(map(plain, value)) if isinstance(value, list | tuple) else plain(value), logged


def call_on_batch(trl: dict[str, Any], verl: dict[str, list[Any]], seed: int) -> list[Returned] | NotANumber:
    """Seed the global random generators, and call the loaded function on a batch.

    `trl` and `verl` hold the batch's arguments in each convention. Returns the function's values as plain
    data, or one `NotANumber` if it returned no sequence.
    """
    seed_generators(seed)
    columns: dict[str, list[Any]] = {}
    metrics: dict[str, list[float]] = {}
    if _convention == "verl batch":
        result = _invoke({f"{key}s": values for key, values in verl.items()})
    else:
        logging = {
            "log_extra": lambda column, values: columns.setdefault(column, []).extend(values),
            "log_metric": lambda name, value: metrics.setdefault(name, []).append(float(value)),
        }
        result = _invoke(trl | logging)
    result = event_loop().run_until_complete(result) if isinstance(result, Awaitable) else result
    result = result.tolist() if hasattr(result, "tolist") else result
    if isinstance(result, str | bytes | dict) or not isinstance(result, Iterable):
        return NotANumber(repr(result)[:80])
    returned = [_returned(value, "steps" in trl) for value in result]
    columns |= {name: [sum(values) / len(values)] * len(returned) for name, values in metrics.items()}
    for name, values in columns.items():
        for (_, logged), value in zip(returned, values, strict=False):
            logged[str(name)] = _loggable(value)
    return returned


def call_on_each(
    verl: dict[str, list[Any]], seed: int, has_steps: bool, limit: int, seconds: float
) -> Iterator[tuple[int, Returned | Problem]]:
    """Seed the global random generators, and call the loaded function on each rollout, `limit` at a time."""
    seed_generators(seed)
    rows = (dict(zip(verl, row, strict=True)) for row in zip(*verl.values(), strict=True))
    for index, value in as_they_finish([partial(_invoke, row) for row in rows], limit, seconds):
        yield index, value if isinstance(value, Problem) else _returned(value, has_steps)
