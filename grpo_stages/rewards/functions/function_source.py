"""Finding and hashing a user's function without running any of their code."""

import sys
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from pathlib import Path

from ....storage import UserError
from ....storage.files import hash_file
from ...config import Config, Function
from ...config.toolset import Toolset


def _module_file(name: str) -> Path | None:
    top, *inner = name.split(".")
    spec: ModuleSpec | None = PathFinder.find_spec(top, [*sys.path, str(Path.cwd())]) or find_spec(top)
    if name.startswith("grpo_flow.configs."):  # The bundled judges. An editable install has no such folder.
        spec, inner = find_spec("grpo_flow.configs"), inner[1:]
    for part in inner:
        if spec is not None:
            spec = PathFinder.find_spec(part, list(spec.submodule_search_locations or ()))
    return Path(spec.origin) if spec and spec.origin else None


def source_id(function: Function) -> str:
    """Return `name@hash`, with the sha256 of the function's file. Files that it imports are not covered."""
    location = function.location
    file = Path(location) if location.endswith(".py") else _module_file(location)
    if file is None or not file.is_file():
        raise UserError(
            f"Cannot find {location}, for the function {function.function_name}. "
            "Write its path as file.py:name, or as module:name for an installed module."
        )
    return f"{function.function_name}@{hash_file(file)}"


def functions_of(config: Config) -> dict[str, Function]:
    """Return the config's reward functions and judge, keyed by their settings, such as `rewards.0`."""
    named = {f"rewards.{index}": reward for index, reward in enumerate(config.rewards)} | {
        "judge": config.judge
    }
    return {key: function for key, function in named.items() if isinstance(function, Function)}


def toolset_sources(toolset: Toolset) -> dict[str, str]:
    """Return the `source_id` of each tool, of the environment, and of the functions that run beside it."""
    paths = {f"tools.{index}": path for index, path in enumerate(toolset.tools)} | {
        "environment": toolset.environment
    }
    named = {key: Function(path=path) for key, path in paths.items() if path and ":" in path}
    return {key: source_id(function) for key, function in (named | toolset.functions).items()}
