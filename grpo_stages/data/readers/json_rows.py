"""Rows from JSON, told apart by content and not by name: lines of objects, an array, or one document.

Python's `json` decodes each value. The loop around it is ours, because the readers of pandas, Arrow and
`datasets` give a column one type, which turns 1.50 into 1.5 or refuses a late string, and name no row's line.
"""

import json
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from ....storage.errors import UserError
from ...core.text_files import MAX_ROW_CHARACTERS, open_text

MAX_NESTING = 64
Rows = Iterator[tuple[str, dict[str, Any]]]  # With each row's place in the file: "line 2", "row 7".
_SPACE = re.compile(r"[\s\ufeff\x1a]*")


class TypedFloat(float):
    """Remembers its spelling, so that the answer 1.50 stays 1.50."""

    text: str

    def __new__(cls, text: str) -> "TypedFloat":
        number = super().__new__(cls, text)
        number.text = text
        return number


_DECODER = json.JSONDecoder(parse_float=TypedFloat, strict=False)


def as_typed(value: Any) -> str | None:
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, TypedFloat):
        return value.text
    if isinstance(value, float) and value != value:  # NaN is pandas' missing value.
        return None
    if isinstance(value, list) and len(value) == 1:
        return as_typed(value[0])
    return (
        json.dumps(value, ensure_ascii=False, default=str)
        if isinstance(value, list | dict | bool)
        else str(value)
    )


def too_large(where: str) -> UserError:
    return UserError(f"{where} has more than {MAX_ROW_CHARACTERS:,} characters. Shorten or remove the row.")


def _too_deep(where: str) -> UserError:
    return UserError(f"{where} is nested more than {MAX_NESTING} levels deep. Flatten or remove the row.")


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING):
        children = (
            inner for outer in level for inner in (outer.values() if isinstance(outer, dict) else outer)
        )
        level = [child for child in children if isinstance(child, dict | list)]
        if not level:
            return False
    return True


class _Parser:
    """JSON values one after another, from a text that starts at line `first_line` of the file."""

    def __init__(self, path: Path, text: str, first_line: int) -> None:
        self.path, self.text, self.line, self.position = path, text, first_line, 0

    def peek(self) -> str:
        return self.text[self.position : self.position + 1]

    def move_to(self, position: int) -> None:
        space = _SPACE.match(self.text, position)
        assert space is not None
        self.line += self.text.count("\n", self.position, space.end())
        self.position = space.end()

    def value(self, is_row: bool = True) -> Any:
        start = self.position
        try:
            value, end = _DECODER.raw_decode(self.text, start)
        except RecursionError as error:
            raise _too_deep(self.where) from error
        except ValueError as error:
            self.move_to(min(getattr(error, "pos", start), len(self.text.rstrip()) - 1))
            reason = getattr(error, "msg", "a number is too long")
            raise UserError(f"{self.where} is not valid JSON ({reason}). Mend or remove it.") from error
        if not isinstance(value, dict):
            raise UserError(
                f'{self.where} is not an object. Write each row as {{"prompt": ..., "answer": ...}}.'
            )
        if is_row and end - start > MAX_ROW_CHARACTERS:
            raise too_large(self.where)
        if self.text.count("{", start, end) + self.text.count("[", start, end) > MAX_NESTING and _is_too_deep(
            value
        ):
            raise _too_deep(self.where)
        self.move_to(end)
        return value

    @property
    def where(self) -> str:
        return f"{self.path}, line {self.line}"

    def rows(self) -> Rows:
        """Objects, with or without commas between them and brackets around them."""
        self.move_to(0)
        is_array = self.peek() == "["
        self.move_to(self.position + is_array)
        while self.peek() not in ("", "]" * is_array):
            yield f"line {self.line}", self.value()
            if self.peek() == ",":
                self.move_to(self.position + 1)
        if is_array and self.text[self.position :].strip("\x1a \t\n") != "]":
            raise UserError(
                f"{self.where}: the file does not end with its array's `]`. Mend it, or copy it again."
            )


def _rows_of_document(document: dict[str, Any]) -> list[dict[str, Any]] | None:
    """Of {"data": [rows]}, or of a table as pandas and `datasets` write it. None for a single row."""
    values = list(document.values())
    if "".join(document).isdigit() and all(isinstance(row, dict) for row in values):
        return values
    names, data = document.get("columns"), document.get("data")
    if isinstance(names, list) and isinstance(data, list) and all(isinstance(row, list) for row in data):
        return [dict(zip(map(str, names), row, strict=False)) for row in data]
    tables = [
        v
        for v in values
        if isinstance(v, list) and v and all(isinstance(r, dict) and "role" not in r for r in v)
    ]
    if len(tables) == 1 and not any(key.lower() in ("prompt", "question", "problem") for key in document):
        return tables[0]
    if values and all(
        isinstance(v, dict) and v.keys() == values[0].keys() and "".join(v).isdigit() for v in values
    ):
        values = [list(column.values()) for column in values]
    is_columns = all(isinstance(v, list) and v and len(v) == len(values[0]) for v in values)
    if values and is_columns and not isinstance(values[0][0], dict):
        return [dict(zip(document, row, strict=True)) for row in zip(*values, strict=True)]
    return None


def _lines(file: TextIO) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, each cut off just beyond the limit on a row."""
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 2), ""), 1):
        if not _SPACE.fullmatch(line):
            yield number, line


def json_rows(path: Path, encoding: str | None = None) -> Rows:
    with open_text(path, encoding) as file:
        start = [line.strip("\ufeff \t\n") for _, line in islice(_lines(file), 2)]
        file.seek(0)
        if len(start) == 2 and all(line.startswith("{") for line in start) and start[0] != "{":
            for number, line in _lines(file):
                if len(line) > MAX_ROW_CHARACTERS:
                    raise too_large(f"{path}, line {number}")
                yield from _Parser(path, line, number).rows()
            return
        text = file.read()
    parser = _Parser(path, text, 1)
    parser.move_to(0)
    if parser.peek() == "{":
        rows = _rows_of_document(parser.value(is_row=False))
        if rows is not None and not parser.peek():
            yield from ((f"row {number}", row) for number, row in enumerate(rows, 1))
            return
    yield from _Parser(path, text, 1).rows()
