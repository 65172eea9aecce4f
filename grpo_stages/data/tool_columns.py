"""Reading tool calls and tools' descriptions, in the forms that data sets give them."""

import json
from contextlib import suppress
from typing import Any

from .readers.rows import printed_value

Schemas = list[dict[str, Any]]  # Descriptions of tools, in the form that chat templates take.


def _without_gaps(value: Any) -> Any:
    """Drop keys whose value is None. Arrow gives every object of a column the keys of all the others."""
    if isinstance(value, dict):
        return {key: _without_gaps(inner) for key, inner in value.items() if inner is not None}
    return list(map(_without_gaps, value)) if isinstance(value, list) else value


def _functions(value: Any) -> Schemas | None:
    """Return a list of calls or of descriptions with each under `function`, or None if it is neither."""
    value = printed_value(value) if isinstance(value, str) else _without_gaps(value)
    if isinstance(value, list):
        value = [printed_value(each) if isinstance(each, str) else each for each in value]
    if not (value and isinstance(value, list) and all(isinstance(each, dict) for each in value)):
        return None
    wrapped = [{"type": "function"} | (each if "function" in each else {"function": each}) for each in value]
    is_named = all(isinstance(each["function"], dict) and each["function"].get("name") for each in wrapped)
    return wrapped if is_named else None


def schemas_in(cell: Any) -> Schemas | None:
    """Return the tools that a `tools` cell describes, or None if it holds something else."""
    return _functions(cell)


def calls_in(value: Any) -> Schemas | None:
    """Return a message's `tool_calls` with their arguments as objects, or None if they cannot be read."""
    calls = _functions(value)
    for function in (each["function"] for each in calls or ()):
        if isinstance(arguments := function.setdefault("arguments", {}), str):  # This is OpenAI's form.
            with suppress(ValueError, RecursionError):
                function["arguments"] = json.loads(arguments)
    return calls
