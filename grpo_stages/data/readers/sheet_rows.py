"""Reading rows from an Excel workbook, through openpyxl."""

from collections import Counter
from itertools import chain, islice
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

from ....storage import UserError, first_line
from .delimited_rows import HEADER_WITHIN_ROWS, IsKnown
from .rows import Rows


def _names(cells: tuple[Any, ...]) -> list[str]:
    return ["" if cell is None else str(cell).strip() for cell in cells]


def sheet_rows(path: Path, is_known: IsKnown) -> Rows:
    """Yield the rows below the header, which is the row of any sheet with the most known column names.

    A formula gives the value that the spreadsheet program last computed for it.
    """
    import openpyxl

    try:
        book = openpyxl.load_workbook(path, read_only=True, data_only=True)
    except (OSError, ValueError, LookupError, SyntaxError, BadZipFile) as error:
        raise UserError(
            f"Cannot read {path} as a workbook ({first_line(error)}). Save it as .xlsx again."
        ) from error
    try:
        tables = []
        for sheet in book.worksheets:
            sheet.reset_dimensions()  # Some programs store a wrong size.
            rows = enumerate(sheet.iter_rows(values_only=True), 1)
            top = list(islice(rows, HEADER_WITHIN_ROWS))
            known = [(sum(map(is_known, _names(cells))), any(cells)) for _, cells in top]
            if top:
                at = known.index(max(known))
                tables.append((known[at], sheet.title, _names(top[at][1]), chain(top[at + 1 :], rows)))
        best = [table for table in tables if table[0] == max(each[0] for each in tables)]
        if len(best) > 1:
            names = " and ".join(repr(table[1]) for table in best)
            raise UserError(
                f"Cannot tell which of the sheets {names} of {path} holds the data. "
                "Save the right one in a file of its own."
            )
        for _, _, header, rows_below in best:
            if repeated := [name for name, count in Counter(header).items() if name and count > 1]:
                raise UserError(f"{path} has two columns named {repeated[0]!r}. Rename one.")
            for number, cells in rows_below:
                if any(_names(cells)):
                    values = chain(cells, [None] * len(header))
                    yield (
                        f"row {number}",
                        {name: cell for name, cell in zip(header, values, strict=False) if name},
                    )
    finally:
        book.close()
