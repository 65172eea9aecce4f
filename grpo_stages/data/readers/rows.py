"""What every reader yields: rows with their places in the source, and numbers that keep their spelling."""

import ast
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from ....storage import UserError
from ...core.text_files import MAX_ROW_CHARACTERS

Rows = Iterator[tuple[str, dict[str, Any]]]  # Each row comes with its place, such as "line 2" or "row 7".


class TypedFloat(float):
    """A float that remembers how it was written, so that the answer 1.50 stays 1.50."""

    text: str

    def __new__(cls, text: str) -> "TypedFloat":
        """Parse the text as a float, and keep the text."""
        number = super().__new__(cls, text)
        number.text = text
        return number


def as_typed(value: Any) -> str | None:
    """Return a cell's value as text, spelt as in the source. None and NaN give None.

    A list of one item gives that item's text. Other lists, dicts and booleans are written as JSON.
    """
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, TypedFloat):
        return value.text
    if isinstance(value, float) and value != value:  # NaN is pandas' missing value.
        return None
    if isinstance(value, list) and len(value) == 1:
        return as_typed(value[0])
    is_json = isinstance(value, list | dict | bool)
    return json.dumps(value, ensure_ascii=False, default=str) if is_json else str(value)


def printed_value(text: str) -> Any:
    """Read a value that was written as JSON or printed by Python. Return None if the text is neither."""
    # NumPy, and so pandas, prints a list without commas.
    for parse in (json.loads, lambda text: ast.literal_eval(re.sub(r"\}\s+\{(?=['\"])", "}, {", text))):
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return parse(text)
    return None


def too_large(where: str) -> UserError:
    """Return the error for a row that is over the size limit. `where` names the file and the line."""
    return UserError(f"{where} has more than {MAX_ROW_CHARACTERS:,} characters. Shorten or remove the row.")


def numbered(rows: Iterable[dict[str, Any]]) -> Rows:
    """Give each row its place, "row 1", "row 2" and so on, for a source whose rows are not lines."""
    return ((f"row {number}", row) for number, row in enumerate(rows, 1))
