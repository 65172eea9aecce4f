"""Loading a checked `Config` from a YAML file or a bundled name, with KEY=VALUE overrides."""

import re
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from ...storage import RunFolder, UserError
from ..core.text_files import open_text
from .fields import Location, Shorthand
from .lookup import fields_at, marks, sections_of
from .mistakes import explain_mistakes
from .root import Config
from .runtime import Runtime
from .yaml_text import parse_yaml

_BUNDLED = resources.files("grpo_flow.configs")
MAX_CHARACTERS = 2**20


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
    raise UserError(f"{path} has more than 1 MB, so it is no config. To train on it, name it as data.train.")


def _read(config: str | Path) -> dict[str, Any]:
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


def _override(settings: dict[str, Any], override: str) -> None:
    key, equals, text = override.partition("=")
    key = key.strip()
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
        section[int(last) if isinstance(section, list) else last] = value
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise UserError(
            f"--set {key}: the config has no such place. Set `{parents[0]}` as a whole instead."
        ) from error


def load_config(config: str | Path, overrides: Sequence[str] = ()) -> Config:
    """Load a YAML file or a bundled config, and apply the KEY=VALUE overrides.

    A path in a file is relative to that file's folder. A path in an override is relative to the working
    folder.
    """
    return build_config(_read(config), f"The config {config}", overrides)


def stored_config(folder: RunFolder, overrides: Sequence[str] = ()) -> Config:
    """Load the config that a run has stored. Settings that are newer than the run get their defaults."""
    return build_config(folder.record().config, f"The config of {folder.path}", overrides)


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
