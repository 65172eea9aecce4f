"""Rows from a JSONL file, a hub data set or a generated task."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from grpo_flow.grpo_stages.config import Source
from grpo_flow.grpo_stages.data.rendering import Prompt
from grpo_flow.grpo_stages.data.tasks import generate
from grpo_flow.grpo_stages.data.text_files import open_text
from grpo_flow.storage.errors import UserError, first_line

_PROMPT_COLUMNS = ("prompt", "question", "problem")
_ANSWER_COLUMNS = ("answer", "ground_truth", "target")


class Problem(NamedTuple):
    prompt: Prompt
    answer: str | None
    solution: str | None


def _jsonl(path: Path) -> Iterator[tuple[str, Any]]:
    with open_text(path) as file:
        for number, line in enumerate(file, 1):
            if line.strip():
                try:
                    yield f"{path}, line {number}", json.loads(line, parse_int=str, parse_float=str)
                except (ValueError, RecursionError) as error:
                    raise UserError(f"{path}, line {number} is not JSON. Mend or remove the line.") from error


def _rows(source: Source, split: str) -> Iterator[tuple[str, Any]]:
    if source.path is not None:
        yield from _jsonl(Path(source.path))
        return
    if source.task is not None:
        rows = generate(source.task, split, source.size)
    else:
        import datasets

        try:
            rows = datasets.load_dataset(
                source.dataset, source.subset, split=source.split or split, revision=source.revision
            )
        except (OSError, ValueError) as error:
            raise UserError(
                f"Cannot load the data set {source.dataset}: {first_line(error)} Check data.{split}."
            ) from error
    for number, row in enumerate(rows, 1):
        yield f"{source.task or source.dataset}, row {number}", row


def _column(row: dict[str, Any], chosen: str | None, usual: tuple[str, ...], setting: str, where: str) -> str:
    found = [name for name in row if (name == chosen if chosen else name.lower() in usual)]
    if len(found) != 1:
        raise UserError(f"{where} has the columns {', '.join(found or row)}. Pick one with {setting}.")
    return found[0]


def read_problems(
    source: Source, split: str, prompt_column: str | None, answer_column: str | None
) -> Iterator[Problem]:
    for where, row in _rows(source, split):
        if not isinstance(row, dict):
            raise UserError(f'{where} is not an object. Write it as {{"prompt": ..., "answer": ...}}.')
        prompt = row[_column(row, prompt_column, _PROMPT_COLUMNS, "data.prompt_column", where)]
        answer = row[_column(row, answer_column, _ANSWER_COLUMNS, "data.answer_column", where)]
        if not prompt or not isinstance(prompt, str | list):
            raise UserError(f"{where} has no prompt. Give text or chat messages.")
        answer = None if answer is None else str(answer)
        yield Problem(prompt, answer, row.get("solution") or answer)
