"""What every reader yields: rows with their places, in which a number keeps its spelling."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from ....storage import UserError
from ...core.text_files import MAX_ROW_CHARACTERS

Rows = Iterator[tuple[str, dict[str, Any]]]  # With each row's place in the file: "line 2", "row 7".


class TypedFloat(float):
    """Remembers its spelling, so that the answer 1.50 stays 1.50."""

    text: str

    def __new__(cls, text: str) -> "TypedFloat":
        number = super().__new__(cls, text)
        number.text = text
        return number


def as_typed(value: Any) -> str | None:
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


def too_large(where: str) -> UserError:
    return UserError(f"{where} has more than {MAX_ROW_CHARACTERS:,} characters. Shorten or remove the row.")


def numbered(rows: Iterable[dict[str, Any]]) -> Rows:
    return ((f"row {number}", row) for number, row in enumerate(rows, 1))
