"""Loading a checked `Config` from a YAML file or a bundled name, with KEY=VALUE overrides."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from importlib import resources
from pathlib import Path
from typing import Any

from pydantic import BaseModel, TypeAdapter, ValidationError
from pydantic_core import PydanticUndefined, to_jsonable_python

from ...storage import RunFolder, UserError
from ...storage.record import Phase
from ..core.text_files import open_text
from .fields import Location, Shorthand
from .inline import as_path, restore_functions
from .lookup import fields_at, marks, sections_of
from .mistakes import explain_mistakes
from .root import Config
from .runtime import Runtime
from .yaml_text import parse_yaml

_BUNDLED = resources.files("grpo_flow.configs")
MAX_CHARACTERS = 2**20
ConfigSource = str | Path | Mapping[str, Any] | Config
Overrides = Sequence[str] | Mapping[str, Any]


def bundled_names() -> list[str]:
    """Return the names of the configs that come with the package, without `.yaml`."""
    return sorted(
        file.name.removesuffix(".yaml") for file in _BUNDLED.iterdir() if file.name.endswith(".yaml")
    )


def read_small_text(path: Path) -> str:
    """Return the text of a file of settings. One that is far too large for that is refused unread."""
    if path.stat().st_size <= MAX_CHARACTERS:
        with open_text(path) as file:
            if len(text := file.read(MAX_CHARACTERS + 1)) <= MAX_CHARACTERS:
                return text
    raise UserError(
        f"{path} has more than 1 MB, so it is no config file. If it is data, give it as data.train."
    )


def _plain(value: Any) -> Any:
    """Turn settings that were written in Python into what a YAML file would hold."""
    if isinstance(value, BaseModel):
        return value.model_dump(mode="json")
    if isinstance(value, Mapping):
        return {key: _plain(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return str(value) if isinstance(value, Path) else as_path(value)


def override_texts(overrides: Overrides) -> list[str]:
    """Return overrides as KEY=VALUE texts. A mapping's values may be any settings, functions too."""
    if isinstance(overrides, str):
        return [overrides]
    if not isinstance(overrides, Mapping):
        return list(overrides)
    try:
        return [f"{key}={json.dumps(_plain(value), ensure_ascii=False)}" for key, value in overrides.items()]
    except TypeError as error:
        raise UserError(f"An override cannot be used: {error}. Give plain values or functions.") from error


def key_of(override: str) -> str:
    """Return the setting that a KEY=VALUE or KEY+=VALUE text names."""
    return override.partition("=")[0].removesuffix("+").strip()


def settings_of(config: ConfigSource) -> dict[str, Any]:
    """Return a config's settings as plain data, unchecked, with absolute paths."""
    if isinstance(config, Mapping | Config):
        return anchored(_plain(config), Path.cwd())
    if not isinstance(config, str | Path):
        raise UserError(f"A {type(config).__name__} is no config. Give a YAML file, a dict or a Config.")
    path = Path(config).expanduser()
    if str(config) in bundled_names() and not path.is_file():
        return parse_yaml((_BUNDLED / f"{config}.yaml").read_text(encoding="utf-8"), str(config))
    if not path.is_file():
        raise UserError(
            f"There is no config file {str(config)!r}. "
            f"Give a YAML file, or one of: {', '.join(bundled_names())}."
        )
    settings = parse_yaml(read_small_text(path), str(path))
    if not isinstance(settings, dict):
        raise UserError(
            f"{path} must hold YAML keys, at least `model: {{name: ...}}` and `data: {{train: ...}}`."
        )
    return anchored(settings, path.absolute().parent)


def anchored(value: Any, base: Path, key: str = "") -> Any:
    """Make the paths under `key` absolute."""
    if isinstance(value, dict):
        return {name: anchored(inner, base, f"{key}.{name}".lstrip(".")) for name, inner in value.items()}
    if isinstance(value, list):
        return [anchored(inner, base, f"{key}.{index}") for index, inner in enumerate(value)]
    locations = marks(fields_at(key), Location) if isinstance(value, str) and value else []
    return locations[0].resolve(value, base) if locations else value


def _opened(value: Any, key: str) -> Any:
    """Return a section as a dict, also if it was left out or written as one string."""
    kinds = [kind for field in fields_at(key) for kind in sections_of(field) if issubclass(kind, Shorthand)]
    return kinds[0].expand(value) if kinds and isinstance(value, str) else {} if value is None else value


def _extended(old: Any, value: Any, key: str) -> list[Any]:
    """Add entries to a list. One that it already has is not added, so a command can be repeated."""
    field = next((field for field in fields_at(key) if "tuple[" in str(field.annotation)), None)
    if field is None or key.rpartition(".")[2].isdigit():
        raise UserError(f"--set {key}+=: `{key}` is not a list. Give its whole value, as {key}=VALUE.")

    def checked(entry: Any) -> Any:
        with suppress(ValidationError):
            return TypeAdapter(field.rebuild_annotation()).validate_python([entry])
        return entry

    if old is None:
        old = [] if field.default is PydanticUndefined else to_jsonable_python(field.default)
    entries = [*old] if isinstance(old, list) else [old]
    for entry in value if isinstance(value, list) else [value]:
        entries += [] if checked(entry) in map(checked, entries) else [entry]
    return entries[0] if len(entries) == 1 and not isinstance(old, list) and key == "data.train" else entries


def _override(settings: dict[str, Any], override: str) -> None:
    target, equals, text = override.partition("=")
    key, adds = key_of(override), target.endswith("+")
    if not equals or not re.fullmatch(r"\w+(\.\w+)*", key):
        raise UserError(f"--set takes KEY=VALUE, as in sampling.group_size=16, not {override!r}.")
    value = anchored(parse_yaml(text, f"--set {key}"), Path.cwd(), key)
    *parents, last = key.split(".")
    section: Any = settings
    try:
        for depth, part in enumerate(parents, 1):
            if isinstance(section, list):
                section = section[int(part)]
            else:
                section[part] = _opened(section.get(part), ".".join(parents[:depth]))
                section = section[part]
        if adds:
            value = _extended(None if isinstance(section, list) else section.get(last), value, key)
        section[int(last) if isinstance(section, list) else last] = value
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise UserError(
            f"--set {key}: the config has no such place. Set `{parents[0]}` as a whole instead."
        ) from error


def load_config(config: ConfigSource, overrides: Overrides = ()) -> Config:
    """Load a YAML file, a bundled config, a dict or a `Config`, and apply the overrides.

    A path in a file is relative to that file's folder. Any other is relative to the working folder.
    """
    origin = f"The config {config}" if isinstance(config, str | Path) else "The config"
    return build_config(settings_of(config), origin, override_texts(overrides))


def phase_config(folder: RunFolder, phase: Phase, overrides: Sequence[str] = ()) -> Config:
    """Load the config of one of a run's phases. Settings that are newer than the run get their defaults."""
    return build_config(deepcopy(phase.config), f"The config of {folder}", overrides)


def stored_config(folder: RunFolder, overrides: Sequence[str] = ()) -> Config:
    """Load the newest config that a run has stored, and make its inline functions ready to be called."""
    record = folder.record()
    restore_functions(folder)
    return phase_config(folder, record, overrides)


def build_config(settings: dict[str, Any], origin: str, overrides: Sequence[str]) -> Config:
    """Apply the overrides to `settings` in place, and return the checked config.

    A mistake raises a `UserError`, whose message names the config as `origin`.
    """
    for override in overrides:
        _override(settings, override)
    try:
        config = Config.model_validate(settings)
    except ValidationError as error:
        problems = "".join(f"\n  {line}" for line in explain_mistakes(error))
        raise UserError(f"{origin} cannot be used:{problems}") from error
    Runtime.of(config).check()
    return config
