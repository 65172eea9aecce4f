"""Reading a row's unit tests, in the forms that MBPP, HumanEval and programming contests give them."""

import ast
import io
import re
import tokenize
from contextlib import suppress
from typing import Any, NamedTuple

from .columns import Row, RowError, lookup
from .readers.rows import as_typed, printed_value
from .test_sources import FORMS, can_fail, cases_in, parsed

SETUP_COLUMNS = ("test_imports", "test_setup_code")
STARTER_COLUMN = "starter_code"
_CHECKS = re.compile(r"assert|raise|exit|fail", re.IGNORECASE)


class Suite(NamedTuple):
    """A row's tests: either `cases`, which are Python, or `pairs` of a program's input and output."""

    cases: list[str]
    pairs: list[tuple[str, str]]
    setup: str = ""  # It runs before the cases.
    entry_point: str | None = None  # The function that is tested.
    starter: str = ""  # Code from the prompt, which the rollout may continue and the tests may use.


def _unpacked(cell: Any) -> Any:
    """Return the list or dict that a spreadsheet's cell spells out, or else the cell as it is."""
    if not isinstance(cell, str) or not re.match(r"\s*[\[{]", cell):
        return cell
    with suppress(tokenize.TokenError, SyntaxError):  # NumPy prints a list of texts without commas.
        tokens = tokenize.generate_tokens(io.StringIO(cell.strip()).readline)
        inside = [each for each in tokens if each.string.strip()][1:-1]
        if inside and all(each.type == tokenize.STRING for each in inside):
            return [ast.literal_eval(each.string) for each in inside]
    value = printed_value(cell)
    return cell if value is None else value


def _text(value: Any) -> str:
    return "\n".join(map(_text, value)) if isinstance(value, list) else as_typed(value) or ""


def _pairs(tests: Any) -> list[tuple[str, str]]:
    if isinstance(tests, dict):
        if tests.get("fn_name"):
            raise RowError("has tests that call `fn_name`. Write them as assert statements")
        inputs, outputs = tests.get("inputs", tests.get("input")), tests.get("outputs", tests.get("output"))
        if not (isinstance(inputs, list) and isinstance(outputs, list)):
            inputs, outputs = [inputs], [outputs]
        if len(inputs) != len(outputs):
            raise RowError(f"has {len(inputs)} inputs and {len(outputs)} outputs. Give as many of each")
        tests = zip(inputs, outputs, strict=True)
    pairs = [[each.get("input"), each.get("output")] if isinstance(each, dict) else each for each in tests]
    if not all(isinstance(pair, list | tuple) and len(pair) == 2 and pair[1] is not None for pair in pairs):
        raise RowError(f"has tests that cannot be read. {FORMS}")
    return [(_text(given), _text(expected)) for given, expected in pairs]


def starter_code(text: Any, entry_point: Any) -> str:
    """Return the text if it is Python that defines the entry point, as in HumanEval, and otherwise ""."""
    if isinstance(text, str) and entry_point:
        with suppress(RowError):
            if any(getattr(node, "name", None) == entry_point for node in parsed(text).body):
                return text if text.endswith("\n") else text + "\n"
    return ""


def read_suite(row: Row, column: str) -> Suite | None:
    """Return the row's tests, or None if it has none. Raise a `RowError` if they cannot be read or run."""
    tests = _unpacked(lookup(row, column))
    if not isinstance(tests, list | dict):
        tests = [text] if (text := _text(tests)).strip() else []
    if not tests:
        return None
    if isinstance(tests, dict) or not all(isinstance(each, str) for each in tests):
        return Suite([], pairs) if (pairs := _pairs(tests)) else None
    entry_point = _text(row.get("entry_point")).strip() or None
    if entry_point and not entry_point.isidentifier():
        raise RowError(f"has the entry_point {entry_point!r}. Give the name of a function")
    setup, cases = "".join(_text(_unpacked(row.get(name))) + "\n" for name in SETUP_COLUMNS), []
    for source in (case for each in tests for case in cases_in(each.strip(), entry_point)):
        if can_fail(source):
            cases.append(source)
        elif cases:  # It tests nothing, so it earns no credit by itself.
            cases[-1] += "\n" + source
        else:
            setup += source + "\n"
    if not cases:
        raise RowError("has tests that are only defined, and never run. End them with a call that runs them")
    parsed(setup)
    if not _CHECKS.search(setup + "".join(cases)):
        raise RowError("has tests that check nothing, so any code would pass. Add assert statements")
    return Suite(cases, [], setup, entry_point, starter_code(row.get(STARTER_COLUMN), entry_point))
