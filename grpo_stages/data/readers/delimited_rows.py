"""Reading rows from CSV and TSV files, as spreadsheets and people save them.

Python's `csv` splits the cells. We find the header ourselves, because `csv.Sniffer` and pandas do not skip
title rows above it. We also choose the numeric columns ourselves, because the libraries would read 007 as 7.
"""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any, TextIO

from ....storage import UserError
from ...core.log import log
from ...core.text_files import MAX_ROW_CHARACTERS, open_text
from .rows import Rows, TypedFloat, too_large

HEADER_WITHIN_ROWS = 50
_NUMBER = re.compile(r"-?(?:0|[1-9]\d{0,17})(\.\d+)?")
IsKnown = Callable[[str], bool]


def _find_header(sample: str, delimiters: str, is_known: IsKnown) -> tuple[str, int]:
    """Return the delimiter and the header's row number.

    The best pair gives the most known column names, or else the most regular table.
    """
    candidates = []
    for preference, delimiter in enumerate(delimiters):
        rows: list[list[str]] = []
        with suppress(csv.Error):
            rows.extend(islice(csv.reader(io.StringIO(sample), delimiter=delimiter), HEADER_WITHIN_ROWS))
        filled = [sum(bool(cell.strip()) for cell in row) for row in rows]
        for number, row in enumerate(rows):
            if filled[number]:
                known = sum(is_known(cell) for cell in row)
                regular = Counter(filled)[filled[number]] if filled[number] > 1 and not known else 0
                candidates.append(((known, regular, filled[number], -number, -preference), delimiter, number))
    return max(candidates)[1:] if candidates else (delimiters[0], 0)


def _records(path: Path, file: TextIO, delimiter: str, quoted: bool) -> Iterator[tuple[int, list[str]]]:
    file.seek(0)
    lines = iter(lambda: file.readline(MAX_ROW_CHARACTERS + 2), "")
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    reader, line = (
        csv.reader(lines, delimiter=delimiter, strict=True, quoting=quoting, skipinitialspace=True),
        1,
    )
    try:
        for cells in reader:
            if sum(map(len, cells)) > MAX_ROW_CHARACTERS:
                raise too_large(f"{path}, line {line}")
            yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise too_large(f"{path}, line {line}") from error
        raise UserError(
            f"{path}, line {line} has an unbalanced quote, or text after a closing one ({error}). "
            'Within a quoted cell, write " as "".'
        ) from error


def _table(path: Path, records: Iterator[tuple[int, list[str]]], header_row: int) -> Rows:
    _, cells = next(islice(records, header_row, None), (0, []))
    header = [cell.strip("\ufeff \t\u00a0") for cell in cells]
    if repeated := [name for name, count in Counter(header).items() if name and count > 1]:
        raise UserError(f"{path} has two columns named {repeated[0]!r}. Rename one.")
    width = max((index + 1 for index, name in enumerate(header) if name), default=0)
    for line, row in records:
        if not "".join(row).strip("\x1a \t\n") or row == cells:
            continue
        if len(row) > width and "".join(row[width:]).strip():
            raise UserError(
                f"{path}, line {line} has {len(row)} cells, but the header has {width} "
                f"({', '.join(header)}). Put quotes around a cell that holds the delimiter."
            )
        yield f"line {line}", {name: cell or None for name, cell in zip_longest(header, row[:width]) if name}


def _numeric_columns(rows: Rows) -> set[str]:
    """Return the columns in which every cell can become a number without loss. 007 and 1,234 cannot."""
    numeric: set[str] | None = None
    for _, row in rows:
        numeric = {
            n for n in (row if numeric is None else numeric) if row[n] is None or _NUMBER.fullmatch(row[n])
        }
    return numeric or set()


def _number(cell: str | None) -> Any:
    return None if cell is None else TypedFloat(cell) if "." in cell or cell == "-0" else int(cell)


def delimited_rows(path: Path, is_known: IsKnown, encoding: str | None = None) -> Rows:
    """Yield the rows of a CSV or TSV file, after detecting its delimiter and its header.

    `is_known` says whether a cell is a known column name. An empty cell becomes None.
    """
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    with open_text(path, encoding) as file:
        sample = file.read(2**18)
        declared = re.match(r'"?sep=(.)', sample, re.IGNORECASE)
        usual = "\t,;|" if ".tsv" in path.name.lower() else ",;\t|"
        delimiter, header_row = _find_header(sample, declared[1] if declared else usual, is_known)
        header_row = max(header_row, bool(declared))

        def rows(quoted: bool) -> Rows:
            return _table(path, _records(path, file, delimiter, quoted), header_row)

        quoted = True
        try:  # This first pass also finds any mistake in the file before a row is used.
            numeric = _numeric_columns(rows(quoted))
        except UserError as error:
            if delimiter != "\t" or not isinstance(error.__cause__, csv.Error):
                raise
            quoted = False  # Many programs write tab-separated text with no quoting at all.
            numeric = _numeric_columns(rows(quoted))
        for place, row in rows(quoted):
            if delimiter == "\t" and any(cell and "\t" in cell and "\n" in cell for cell in row.values()):
                log.warning(
                    "%s, %s: a quote joins several lines into one cell. Check that it should.", path, place
                )
            yield place, row | {name: _number(row[name]) for name in numeric}
