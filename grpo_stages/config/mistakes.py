"""Turning pydantic's errors into sentences that name the setting and say how to correct it."""

import difflib
import re
from collections.abc import Iterator, Sequence
from typing import get_args

from pydantic import ValidationError

from .fields import Section
from .lookup import sections_of
from .root import Config

_PATHS = {"path", "advantage", "loss", "tools", "environment"}


def _known_keys(section: type[Section] = Config, prefix: str = "") -> Iterator[str]:
    for name, field in section.model_fields.items():
        yield prefix + name
        for inner in sections_of(field):
            # Where a setting has several kinds, pydantic puts the kind into an error's location.
            tag = inner.model_fields.get("kind")
            kind = get_args(tag.annotation) if tag else ("function",) if name == "judge" else ()
            yield from _known_keys(inner, ".".join((prefix + name, *kind, "")))


def _suggest(location: Sequence[str | int]) -> str:
    """Suggest the most similar key in the same section, or else the same key in another section."""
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


def explain_mistakes(error: ValidationError) -> Iterator[str]:
    """Yield one line for each mistake in the config. It begins with the setting's key, if there is one."""
    problems = error.errors()
    for problem in problems:
        key = re.sub(r"^judge\.\w+", "judge", ".".join(map(str, problem["loc"])))
        match problem["type"]:
            case "extra_forbidden" | "string_pattern_mismatch" if "api_key" in key:  # It may be the secret.
                yield f"{key}: put the key in an environment variable, and give its name as `api_key_env`."
            case "union_tag_invalid" if key == "judge":
                yield f"judge.kind: give function, llm, unit_tests or human, not {problem['ctx']['tag']!r}."
            case "extra_forbidden":
                yield f"{key}: unknown key. {_suggest(problem['loc'])}"
            case "missing":
                yield f"{key}: required, but not given."
            case "value_error":
                yield f"{key + ': ' if key else ''}{problem['ctx']['error']}."
            case "too_short" if len(problems) > 1 and problem["input"]:
                pass  # Pydantic counts a list's bad entries as absent.
            case "string_pattern_mismatch" if {problem["loc"][0], problem["loc"][-1]} & _PATHS:
                yield f"{key}: write it as file.py:name or module:name, not {problem['input']!r}."
            case "model_type":
                cure = " Write {} for its defaults." if problem["input"] is True else ""
                yield f"{key}: expected a section of keys, got {problem['input']!r}.{cure}"
            case _:
                yield f"{key}: {problem['msg']} (got {problem['input']!r})."
