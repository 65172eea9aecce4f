"""Reading rows from JSON: lines of objects, an array of objects, or one document that holds a table.

Python's `json` decodes each value. We wrote the loop around it ourselves, because the readers of pandas,
Arrow and `datasets` give each column one type. That turns 1.50 into 1.5, or refuses a string late in a column
of numbers. They also do not report the line of a row.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, TextIO, cast

from ....storage import UserError
from ...core.text_files import MAX_ROW_CHARACTERS, open_text
from .rows import Rows, TypedFloat, numbered, too_large
from .shards import suffix_of

MAX_NESTING = 64
_ROW_KEYS = ("prompt", "question", "problem", "messages", "conversations")  # A document with one is a row.
_SPACE = re.compile(r"[\s\ufeff\x1a]*")


_DECODER = json.JSONDecoder(parse_float=TypedFloat, strict=False)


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


def _after_space(text: str, position: int) -> int:
    return cast(re.Match[str], _SPACE.match(text, position)).end()


def _decode(path: Path, line: int, text: str, start: int) -> tuple[dict[str, Any], int]:
    """Decode the object that begins at `start`, which is on this line of the file. Return it and its end."""
    try:
        value, end = _DECODER.raw_decode(text, start)
    except RecursionError as error:
        raise _too_deep(f"{path}, line {line}") from error
    except ValueError as error:
        line += text.count("\n", start, min(getattr(error, "pos", start), len(text.rstrip())))
        reason = getattr(error, "msg", "a number is too long")
        raise UserError(f"{path}, line {line} is not valid JSON ({reason}). Fix or remove it.") from error
    if not isinstance(value, dict):
        raise UserError(
            f'{path}, line {line} is not an object. Write each row as {{"prompt": ..., "answer": ...}}.'
        )
    if text.count("{", start, end) + text.count("[", start, end) > MAX_NESTING and _is_too_deep(value):
        raise _too_deep(f"{path}, line {line}")
    return value, end


def _objects(path: Path, line: int, text: str) -> Rows:
    """Yield the objects of a text that begins on this line, with or without commas and brackets."""
    is_array = text.startswith("[", first := _after_space(text, 0))
    counted, start = 0, _after_space(text, first + is_array)
    while text[start : start + 1] not in ("", "]" if is_array else ""):
        line, counted = line + text.count("\n", counted, start), start
        row, end = _decode(path, line, text, start)
        if end - start > MAX_ROW_CHARACTERS:
            raise too_large(f"{path}, line {line}")
        yield f"line {line}", row
        end = _after_space(text, end)
        start = _after_space(text, end + text.startswith(",", end))
    if is_array and text[start:].strip("\x1a \t\n") != "]":
        line += text.count("\n", counted, start)
        raise UserError(
            f"{path}, line {line}: the file does not end with its array's `]`. Fix it, or copy it again."
        )


def _rows_of_document(document: dict[str, Any]) -> list[dict[str, Any]] | None:
    """Return the rows of a document that holds a table, or None if the document is itself one row.

    The table may be {"data": [rows]}, or in one of the layouts that pandas and `datasets` write.
    """
    values = list(document.values())
    if "".join(document).isdigit() and all(isinstance(row, dict) for row in values):
        return values
    names, data = document.get("columns"), document.get("data")
    if isinstance(names, list) and isinstance(data, list) and all(isinstance(row, list) for row in data):
        return [dict(zip(map(str, names), row, strict=False)) for row in data]
    lists = [value for value in values if isinstance(value, list) and value]
    tables = [
        rows
        for rows in lists
        if all(isinstance(row, dict) and not row.keys() & {"role", "from"} for row in rows)
    ]
    if len(tables) == 1 and not any(key.lower() in _ROW_KEYS for key in document):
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
    """Yield the lines that are not blank, with their numbers. Each is cut just beyond a row's size limit."""
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 2), ""), 1):
        if not _SPACE.fullmatch(line):
            yield number, line


def json_rows(path: Path, encoding: str | None = None) -> Rows:
    """Yield the rows of a JSON or JSONL file. The content decides the layout, not the file's name."""
    is_lines = suffix_of(path) != ".json"  # A `.json` file may hold all its rows in one line.
    with open_text(path, encoding) as file:
        start = [line.strip("\ufeff \t\n") for _, line in islice(_lines(file), 2)]
        if (
            start
            and len(start[0]) > MAX_ROW_CHARACTERS
            and not start[0].startswith("[" if is_lines else ("[", "{"))
        ):
            raise too_large(f"{path}, line 1")
        file.seek(0)
        if len(start) == 2 and all(line.startswith("{") for line in start) and start[0] != "{":
            for number, line in _lines(file):
                if len(line) > MAX_ROW_CHARACTERS:
                    raise too_large(f"{path}, line {number}")
                yield from _objects(path, number, line)
            return
        text = file.read()
    if text.startswith("{", first := _after_space(text, 0)):
        document, end = _decode(path, 1 + text.count("\n", 0, first), text, first)
        if _after_space(text, end) == len(text) and (rows := _rows_of_document(document)) is not None:
            yield from numbered(rows)
            return
    yield from _objects(path, 1, text)


def require_short_first_line(path: Path) -> None:
    """Refuse a JSONL file whose first row is too large in any encoding. It is quick, so it can come first."""
    if path.suffix.lower() in (".jsonl", ".ndjson") and path.is_file():
        with suppress(OSError), path.open("rb") as file:
            line = file.readline(4 * MAX_ROW_CHARACTERS + 1)
            if len(line) > 4 * MAX_ROW_CHARACTERS and b"[" not in line[:8]:
                raise too_large(f"{path}, line 1")
