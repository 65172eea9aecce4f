"""From a YAML file or a bundled name, plus KEY=VALUE overrides, to a checked `Config`."""

import difflib
import json
import os
import re
from collections.abc import Iterator, Sequence
from importlib import resources
from pathlib import Path
from typing import Any, get_args

import yaml
from pydantic import ValidationError

from ...storage.errors import UserError
from ...storage.run_folder import RunFolder
from ..core.text_files import open_text
from .root import Config, Section, Source
from .runtime import Runtime

_BUNDLED = resources.files("grpo_flow.configs")
_SOURCE_KEY = re.compile(
    r"(data\.train|data\.test|data\.test_sets\.\w+|reward_model\.pairs)(?P<path>\.path)?"
)
_MODEL_KEY = re.compile(r"(rewards\.\d+\.)?model(\.name)?|reward_model\.name")
_FUNCTION_KEY = re.compile(r"rewards\.\d+\.path|judge(\.path)?|algorithm\.(advantage|loss)")


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, of which YAML would silently keep the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f"`{key.value}` is given twice", problem_mark=key.start_mark
                    )
                seen.add(key.value)
        return super().construct_mapping(node, deep)


# YAML 1.1 reads 1e-6 as text, for want of a dot.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?\d+\.?\d*[eE][-+]?\d+$"), "-+0123456789"
)


def _integer(loader: yaml.SafeLoader, node: yaml.ScalarNode) -> int:
    """YAML 1.1 reads 010 as 8."""
    return int(node.value) if node.value.isdigit() else loader.construct_yaml_int(node)


_Loader.add_constructor("tag:yaml.org,2002:int", _integer)


def _parse(text: str, origin: str) -> Any:
    # Text copied from a web page has no-break spaces where YAML needs plain ones.
    text = re.sub(r"(?m)^[ \xa0-]+|:\xa0", lambda found: found[0].replace("\xa0", " "), text)
    try:
        value = yaml.load(text, _Loader)
        json.dumps(value, default=str, skipkeys=True)  # Refuses an alias that contains itself.
        return value
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{origin}{line}: {error.problem}. Correct the YAML there.") from error
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise UserError(f"{origin} is not valid YAML: {error}") from error


def bundled_names() -> list[str]:
    return sorted(
        file.name.removesuffix(".yaml") for file in _BUNDLED.iterdir() if file.name.endswith(".yaml")
    )


def _read(config: str | Path) -> dict[str, Any]:
    path = Path(config).expanduser()
    if str(config) in bundled_names() and not path.is_file():
        return _parse((_BUNDLED / f"{config}.yaml").read_text(encoding="utf-8"), str(config))
    if not path.is_file():
        raise UserError(
            f"There is no config file {str(config)!r}. "
            f"Give a YAML file, or one of: {', '.join(bundled_names())}."
        )
    with open_text(path) as file:
        settings = _parse(file.read(), str(path))
    if not isinstance(settings, dict):
        raise UserError(
            f"{path} must hold YAML keys, at least `model: {{name: ...}}` and `data: {{train: ...}}`."
        )
    return _anchor(settings, path.absolute().parent)


def _anchored_function(text: str, base: Path) -> str:
    location, colon, name = (text, "", "") if text.endswith(".py") else text.rpartition(":")
    if location.endswith(".py"):
        return f"{_absolute(location, base)}{colon}{name}"
    module = base / f"{location.replace('.', '/')}.py"
    return f"{module}:{name}" if module.is_file() else text


def _absolute(path: str, base: Path) -> str:
    return os.path.normpath(base / os.path.expanduser(path))  # noqa: PTH111 (Path's raises on ~nobody)


def _anchor(value: Any, base: Path, key: str = "") -> Any:
    """Make the paths under `key` absolute. A name that could be a hub id is a path only if it exists."""
    if isinstance(value, dict):
        return {name: _anchor(inner, base, f"{key}.{name}".lstrip(".")) for name, inner in value.items()}
    if isinstance(value, list):
        return [_anchor(inner, base, f"{key}.{index}") for index, inner in enumerate(value)]
    if not isinstance(value, str) or not value:
        return value
    if _FUNCTION_KEY.fullmatch(key):
        return _anchored_function(value, base)
    if source := _SOURCE_KEY.fullmatch(key):
        is_file = bool(source["path"] or Source.model_validate(value).path)
    elif _MODEL_KEY.fullmatch(key):
        is_file = value.startswith((".", "~"))
    else:
        return value
    path = _absolute(value, base)
    return path if is_file or os.path.exists(path) else value  # noqa: PTH110 (Path's raises on a long name)


def _override(settings: dict[str, Any], override: str) -> None:
    key, equals, text = override.partition("=")
    key = key.strip()
    if not equals or not re.fullmatch(r"\w+(\.\w+)*", key):
        raise UserError(f"--set takes KEY=VALUE, as in sampling.group_size=16, not {override!r}.")
    value = _anchor(_parse(text, f"--set {key}"), Path.cwd(), key)
    *parents, last = key.split(".")
    section: Any = settings
    try:
        for part in parents:
            if isinstance(section, list):
                section = section[int(part)]
                continue
            if isinstance(section.get(part), str) and part in ("model", "judge"):
                section[part] = {"name" if part == "model" else "path": section[part]}
            elif isinstance(section.get(part), str) and part in ("train", "test", "pairs"):
                section[part] = Source.model_validate(section[part]).model_dump(exclude_none=True)
            elif section.get(part) is None:
                section[part] = {}
            section = section[part]
        section[int(last) if isinstance(section, list) else last] = value
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise UserError(
            f"--set {key}: the config has no such place. Set `{parents[0]}` as a whole instead."
        ) from error


def _sections(annotation: Any) -> Iterator[type[Section]]:
    if isinstance(annotation, type) and issubclass(annotation, Section):
        yield annotation
    for argument in get_args(annotation):
        yield from _sections(argument)


def _known_keys(section: type[Section] = Config, prefix: str = "") -> Iterator[str]:
    for name, field in section.model_fields.items():
        yield prefix + name
        for inner in _sections(field.annotation):
            kind = get_args(inner.model_fields["kind"].annotation) if name == "rewards" else ()
            yield from _known_keys(inner, ".".join((prefix + name, *kind, "")))


def _suggest(location: Sequence[str | int]) -> str:
    """The nearest key in the same section, or else the same key in another section."""
    parent = ".".join(part for part in location[:-1] if isinstance(part, str))
    keys = [key.rpartition(".") for key in _known_keys()]
    siblings = list(dict.fromkeys(name for section, _, name in keys if section == parent))
    elsewhere = ["".join(key) for key in keys if key[2] == location[-1]]
    if (
        close := difflib.get_close_matches(str(location[-1]).lower(), siblings, 1, 0.8 if elsewhere else 0.6)
        or elsewhere
    ):
        return f"Did you mean {' or '.join(f'`{key}`' for key in close)}?"
    return f"The keys here are: {', '.join(siblings)}."


def _explain(error: ValidationError) -> Iterator[str]:
    problems = error.errors()
    for problem in problems:
        key = ".".join(map(str, problem["loc"]))
        match problem["type"]:
            case "extra_forbidden":
                yield f"{key}: unknown key. {_suggest(problem['loc'])}"
            case "missing":
                yield f"{key}: required, but not given."
            case "value_error":
                yield f"{key + ': ' if key else ''}{problem['ctx']['error']}."
            case "too_short" if len(problems) > 1 and problem["input"]:
                pass  # Pydantic counts a list's bad entries as absent.
            case "string_pattern_mismatch" if problem["loc"][-1] in ("path", "advantage", "loss"):
                yield f"{key}: write it as file.py:name or module:name, not {problem['input']!r}."
            case "model_type":
                yield f"{key}: expected a section of keys, got {problem['input']!r}."
            case _:
                yield f"{key}: {problem['msg']} (got {problem['input']!r})."


def load_config(config: str | Path, overrides: Sequence[str] = ()) -> Config:
    return build_config(_read(config), f"The config {config}", overrides)


def stored_config(folder: RunFolder, overrides: Sequence[str] = ()) -> Config:
    """Settings that are newer than the run get their defaults."""
    return build_config(folder.record().config, f"The config of {folder.path}", overrides)


def build_config(settings: dict[str, Any], origin: str, overrides: Sequence[str]) -> Config:
    for override in overrides:
        _override(settings, override)
    try:
        config = Config.model_validate(settings)
    except ValidationError as error:
        problems = "".join(f"\n  {line}" for line in _explain(error))
        raise UserError(f"{origin} cannot be used:{problems}") from error
    Runtime.of(config).check()
    return config
