"""The tables of settings, from the descriptions on the config's fields."""

import inspect
import json
import re
from collections.abc import Iterator
from typing import get_args

import yaml
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from grpo_flow.grpo_stages.config import CallLimits, CodeLimits, Config, Model, Section
from grpo_flow.grpo_stages.config.fields import FreeOnResume, NotSteered, SettledAt
from grpo_flow.grpo_stages.config.lookup import marks, sections_of
from grpo_flow.grpo_stages.config.sections.rewards import RewardSource


def _kind(section: type[Section]) -> str:
    field = section.model_fields.get("kind")
    return get_args(field.annotation)[0] if field else "function"


def _places(section: type[Section], prefix: str) -> Iterator[tuple[type[Section], str]]:
    """Yield each section below this one, with the words for where it stands."""
    for name, field in section.model_fields.items():
        for inner in sections_of(field):
            if issubclass(inner, RewardSource):
                yield RewardSource, "`rewards`"
                yield inner, f"A reward of `kind: {_kind(inner)}`"
            elif name == "judge":
                yield CallLimits, "Every function and language-model judge"
                yield inner, f"A judge of `kind: {_kind(inner)}`"
                if issubclass(inner, CodeLimits):
                    yield CodeLimits, "The sandbox"
            elif inner is CodeLimits:
                yield inner, "The sandbox"
            else:
                yield inner, f"`{prefix}{name}`"
                if issubclass(inner, Model):
                    yield Model, "Any model"
                yield from _places(inner, f"{prefix}{name}.")


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    if field.default is None or isinstance(field.default, Section):
        return ""
    value = to_jsonable_python(field.default, exclude_none=True)
    if isinstance(value, str) and "\n" in value:  # YAML's own form would break the table's row.
        return f"`{json.dumps(value)}`"
    return f"`{yaml.safe_dump([value], default_flow_style=True, width=999).strip()[1:-1]}`"


def _linked(text: str | None) -> str:
    return re.sub(r"docs/(\w+/)([\w-]+\.md)(#[\w-]+)?", r"[\2](../\1\2\3)", text or "")


def _mark(field: FieldInfo) -> str:
    if marks([field], SettledAt) or marks([field], NotSteered):
        return " †"
    return " ↻" if marks([field], FreeOnResume) else ""


def _block(section: type[Section], title: str) -> str:
    about = _linked(inspect.getdoc(section))
    rows = [
        f"| `{name}`{_mark(field)} | {_default(field)} | {' '.join(_linked(field.description).split())} |\n"
        for name, field in section.model_fields.items()
        if name in inspect.get_annotations(section) and (name != "kind" or section is RewardSource)
    ]
    table = "\n| key | default | meaning |\n| --- | --- | --- |\n" + "".join(rows) if rows else ""
    return f"\n### {title}\n\n{about}\n{table}"


def written() -> str:
    """Return a table for each section of the config."""
    titles: dict[type[Section], dict[str, None]] = {Config: {"Top level": None}}
    for section, place in _places(Config, ""):
        titles.setdefault(section, {})[place] = None
    blocks = (_block(section, ", ".join(places)) for section, places in titles.items())
    return "".join(blocks)
