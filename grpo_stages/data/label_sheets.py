"""The sheet on which people label rollouts: writing it, and reading the labels that they have typed."""

import csv
import json
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...storage import Row, UserError
from .columns import RowError

COLUMNS = ("id", "prompt", "output", "label")
MAX_CELL_CHARACTERS = 32_767  # Excel's limit.
# Excel writes TRUE and FALSE in its own language.
_YES = ("true", "yes", "y", "good", "right", "correct", "wahr", "vrai", "verdadero", "vero", "waar", "истина")
_NO = ("false", "no", "n", "bad", "wrong", "incorrect", "falsch", "faux", "falso", "onwaar", "ложь")
_WORDS = dict.fromkeys(_YES, 1.0) | dict.fromkeys(_NO, 0.0)


def _for_a_cell(text: str) -> str:
    """Spell out the control characters that a sheet cannot hold, and cut the middle of too long a text."""
    text = re.sub(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]", lambda found: ascii(found[0])[1:-1], text)
    half = MAX_CELL_CHARACTERS // 2 - 8
    return text if len(text) < MAX_CELL_CHARACTERS else f"{text[:half]} […] {text[-half:]}"


def _write_csv(path: Path, rows: Sequence[Row]) -> None:
    with path.open("w", encoding="utf-8-sig", newline="") as file:  # Excel needs the BOM to see UTF-8.
        writer = csv.writer(file, quoting=csv.QUOTE_ALL)
        writer.writerow(COLUMNS)
        for row in rows:
            # A spreadsheet would take a cell that begins so for a formula. The apostrophe keeps it text.
            cells = (_for_a_cell(row[name] or "") for name in COLUMNS)
            writer.writerow("'" * bool(re.match(r"\s*[=+@-]|[\t\r]", cell)) + cell for cell in cells)


def _write_xlsx(path: Path, rows: Sequence[Row]) -> None:
    from openpyxl import Workbook
    from openpyxl.styles import Alignment, Font

    book = Workbook()
    sheet = book.worksheets[0]
    sheet.title, sheet.freeze_panes = "labels", "A2"
    for column, (name, width) in enumerate(zip(COLUMNS, (14, 50, 70, 10), strict=True), 1):
        sheet.cell(1, column, name).font = Font(bold=True)
        sheet.column_dimensions["ABCD"[column - 1]].width = width
        for number, row in enumerate(rows if name != "label" else (), 2):
            cell = sheet.cell(number, column, _for_a_cell(row[name]))
            cell.data_type, cell.quotePrefix = "s", True  # It is text, even if it begins with `=`.
            cell.alignment = Alignment(wrap_text=name != "id", vertical="top")
    book.save(path)


def _write_jsonl(path: Path, rows: Sequence[Row]) -> None:
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")


def write_sheet(path: Path, rows: Sequence[Row]) -> None:
    """Write rows with the keys of `COLUMNS`, in the format that the file's suffix names."""
    write = {".csv": _write_csv, ".xlsx": _write_xlsx, ".jsonl": _write_jsonl}.get(path.suffix.lower())
    if write is None:
        raise UserError(f"Cannot tell the format of {path}. End its name with .xlsx, .csv or .jsonl.")
    try:
        if path.exists():
            raise UserError(f"{path} already exists, and may hold someone's labels. Give another name.")
        path.parent.mkdir(parents=True, exist_ok=True)
        write(path, rows)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. Choose another place.") from error


def read_label(cell: Any) -> float | None:
    """Return the number that a person's label stands for, or None if the cell is empty."""
    text = "" if cell is None or cell != cell else str(cell).strip().casefold()
    if not text or text in _WORDS:
        return _WORDS.get(text)
    try:
        number = float(text.removesuffix("%").replace(",", ".")) / (100 if text.endswith("%") else 1)
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise RowError(f"has the label {str(cell)[:40]!r}. Write 1 or 0, yes or no, or a grade such as 0.5")
    return number
