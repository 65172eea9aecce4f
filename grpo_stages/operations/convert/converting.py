"""Writing the config for a TRL or a verl job, with a list of what it lacks."""

import os
import re
from collections.abc import Iterator
from copy import deepcopy
from functools import reduce
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from ....storage import UserError
from ....storage.buckets.transfers import is_taken, written_to
from ...config import Config, build_config
from ...config.loading import anchored, read_small_text
from ...config.lookup import fields_at
from ...config.yaml_text import parse_yaml
from . import trl, verl
from .foreign import Foreign, Settings
from .shell import arguments_in

_VERL = re.compile(r"(?:^|[\s\"'])\+*(?:actor_rollout_ref|data|trainer|algorithm)\.[\w.]+=")
_REQUIRED = {"model.name": "YOUR_MODEL", "data.train": "YOUR_PROMPTS.jsonl"}


class Conversion(NamedTuple):
    """A converted job."""

    config: str  # As YAML.
    not_carried: list[str]
    without_effect: list[str]  # The keys that do not change what is learnt.


def _job(source: str) -> tuple[Any, Settings]:
    """Return the trainer's module, and the settings that a file or a command line gives."""
    is_file = os.path.isfile(source)  # noqa: PTH113 (Path's raises on a long name)
    text, origin = (read_small_text(Path(source)), source) if is_file else (source, "The command line")
    if _VERL.search(text):
        return verl, arguments_in(text, origin)
    if not is_file:
        raise UserError(
            f"There is no file {source!r}. Give TRL's YAML or JSON, or verl's script or arguments."
        )
    given = (
        None
        if source.endswith(".py")
        else parse_yaml(text.replace("\t", " ") if text.lstrip()[:1] == "{" else text, origin)
    )
    if not isinstance(given, dict):
        raise UserError(
            f"{source} holds neither TRL's settings nor verl's arguments. In a TRL script, write them out "
            "with `Path('job.json').write_text(training_args.to_json_string())`."
        )
    return (
        (verl, dict(_dotted(given)))
        if "actor_rollout_ref" in given
        else (trl, {str(key): value for key, value in given.items()})
    )


def _dotted(section: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in section.items():
        if isinstance(value, dict):
            yield from _dotted(value, f"{prefix}{key}.")
        elif key != "_target_":
            yield f"{prefix}{key}", value


def _without_none(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_none(inner) for key, inner in value.items() if inner is not None}
    return list(map(_without_none, value)) if isinstance(value, list) else value


def _nested(settings: Settings) -> dict[str, Any]:
    """Turn dotted keys into sections, in the order of the config's own, and leave out our defaults."""
    config: dict[str, Any] = {}
    for key in sorted(settings, key=lambda key: list(Config.model_fields).index(key.partition(".")[0])):
        *parents, last = key.split(".")
        value, default = settings[key], fields_at(key)[0].default
        is_default = value == (list(default) if isinstance(default, tuple) else default) and parents != [
            "lora"
        ]
        if value is not None and not is_default:
            reduce(lambda section, part: section.setdefault(part, {}), parents, config)[last] = value
    return _without_none(config)


def convert(source: str, out: str | Path | None = None) -> Conversion:
    """Convert TRL's YAML or JSON, or verl's script or command line. Write the config to `out`, if given."""
    if out is not None and is_taken(out):
        raise UserError(f"{out} exists. Remove it, or give another --out.")
    trainer, given = _job(source)
    for other, usual in verl.RENAMED.items():
        given = {
            usual + key[len(other) :] if key.startswith(other) else key: value
            for key, value in given.items()
            if value is not None or not key.startswith(other)
        }
    unknown = {key: value for key, value in given.items() if trainer is verl and "$" in str(value)}
    job = Foreign({key: value for key, value in given.items() if key not in unknown}, trainer.DEFAULTS)
    job.lost += [
        f"{key}={value}: its value is known only when the script runs"
        for key, value in unknown.items()
        if not trainer.HARMLESS.search(key)
    ]
    try:
        settings = trainer.converted(job)
    except (TypeError, ValueError, AttributeError) as error:
        raise UserError(f"{source} has a setting of the wrong type ({error}). Correct it.") from error
    for key, placeholder in _REQUIRED.items():
        if not settings.get(key):
            settings[key] = placeholder
            job.lost.append(f"Nothing gives `{key}`. Replace {placeholder}")
    config = _nested(settings)
    if out is not None and Path(out).absolute().parent != Path.cwd():
        config = anchored(config, Path.cwd())
    lost, harmless = job.left_over(trainer.HARMLESS)
    try:
        build_config(deepcopy(config), "As it stands, this config", ())
    except UserError as error:
        lost.append(" ".join(str(error).split()).rstrip("."))
    header = "".join(f"# Not carried over: {' '.join(line.split())}.\n" for line in lost)
    text = header + yaml.safe_dump(config, sort_keys=False, allow_unicode=True)
    if out is not None:
        try:
            with written_to(out) as path:
                path.write_text(text, encoding="utf-8")
        except OSError as error:
            raise UserError(f"Cannot write {out}: {error.strerror}. Give another --out.") from error
    return Conversion(text, lost, harmless)
