"""Running the answer checker on a JSONL file of reference answers and completions."""

import json
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from ...storage import UserError
from ..core.log import log
from ..data.readers.json_rows import json_rows
from ..data.readers.rows import as_typed
from ..rewards.math.checker import AnswerChecker


def _rows(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    for place, row in json_rows(path):
        if "gold" not in row or "completion" not in row:
            raise UserError(
                f"{path}, {place} has the keys {', '.join(row)}. Give it `gold` and `completion`."
            )
        yield place, row


def grade_lines(path: Path) -> Iterator[str]:
    """Yield each row as a line of JSON, with `correct` added. A row needs `gold` and `completion`."""
    rows = list(_rows(path))  # A broken line is reported before any output.
    problems: dict[str, list[str]] = {}
    with closing(AnswerChecker()) as checker:
        for place, row in rows:
            correct, error = checker.check(as_typed(row["gold"]), as_typed(row["completion"]) or "")
            if correct is None or error:
                problems.setdefault(
                    f"the checker {error}" if error else "the reference answer cannot be read", []
                ).append(place)
            line = json.dumps(row | {"correct": bool(correct)}, ensure_ascii=False)
            yield line.encode(
                errors="backslashreplace"
            ).decode()  # Half of a surrogate pair cannot be printed.
    for problem, places in problems.items():
        log.warning(
            "%d row(s) are graded wrong because %s. The first is %s.", len(places), problem, places[0]
        )
