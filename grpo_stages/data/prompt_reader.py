"""Turning a source's rows into stored prompts, and leaving out those that cannot be trained on."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import pyarrow as pa

from ...storage import UserError
from ..config import Data, Source
from ..core.conversations import transcript
from ..core.prompts import Prompt, as_messages, prompt_id
from ..core.text_files import MAX_ROW_CHARACTERS
from .columns import PROMPT_NAMES, ColumnRoles, Columns, Row, RowError
from .first_rows import first_rows
from .lengths import LengthCheck
from .missing_parts import different_golds, missing_parts, suspect_columns
from .prompt_needs import PromptNeeds
from .prompt_set import SCHEMA, PromptSet
from .prompt_templates import Template, template_of
from .readers.rows import Rows
from .readers.sources import describe
from .suites import STARTER_COLUMN, read_suite, starter_code
from .tool_columns import Schemas, schemas_in

AnswerCheck = Callable[[str | None], object]  # Its result is true if the reference answer can be read.
PREVIEW_ROWS = 20
SOLUTION_TURNS = "solution_messages"  # The key under which a row keeps a solution that calls tools.
_CHUNK_ROWS, _CHUNK_CHARACTERS = 8192, 2**26  # One of Arrow's arrays holds at most 2 GB of text.
_DECIMAL_COMMA = re.compile(r"\s*-?[\d. \xa0]*\d,(\d\d?|\d{4,})\s*")
_ENCODE = json.JSONEncoder(default=str).encode
_TOTAL = re.compile(
    r"\s*(?:(?:grand |sub-?)?totals?|sum|average|[合総总小]?\s*[計计]|平均)(?: \(\d+ \w+\))?\s*[:\uff1a]?\s*",
    re.IGNORECASE,
)


class _Stored(NamedTuple):
    """A row of the stored table."""

    prompt_id: str
    prompt: str
    is_chat: bool
    answer: str | None
    solution: str | None
    columns: str

    @property
    def size(self) -> int:
        return len(self.prompt) + len(self.columns) + len(f"{self.answer}{self.solution}".encode())


class PromptReader:
    """Reads one source after another, and keeps each prompt only once."""

    def __init__(
        self, data: Data, needs: PromptNeeds, lengths: LengthCheck, is_readable: AnswerCheck
    ) -> None:
        self._data, self._needs, self._lengths = data, needs, lengths
        self._is_readable = is_readable
        self._seen: dict[str, int] = {}  # The id of each prompt -> a hash of its reference answer.
        self._in_tests: set[str] = set()
        self._copies: Counter[str] = Counter()

    def _identity(self, prompt: Prompt, row: Row, own_tools: Schemas | None) -> str:
        if not self._needs.has_environment:
            return prompt_id(prompt, *(own_tools or ()))
        self._copies[whole := prompt_id(prompt, row)] += 1  # It may make another task of each copy of a row.
        return prompt_id(whole, self._copies[whole])

    def _stored(
        self, result: PromptSet, place: str, row: Row, template: Template
    ) -> tuple[Prompt, _Stored] | None:
        """Return a row's templated prompt and its stored form, or None if it holds no prompt."""
        layout, renderer, own_tools = result.layout, self._lengths.renderer, schemas_in(row.get("tools"))
        as_read, answer, solution = layout.read(
            row, bool(renderer.tools or (own_tools and self._needs.needs_solutions))
        )
        if result.rows <= PREVIEW_ROWS:
            result.preview.append({"prompt": as_read, "answer": answer and answer[:1000]})
        is_empty = not any(message["content"].strip() for message in as_messages(as_read))
        if is_empty and not (self._needs.has_environment and as_read != []):
            result.note("empty", place)
            return None
        if isinstance(as_read, str) and _TOTAL.fullmatch(as_read):
            result.note("total", place)
            return None
        prompt = template(as_read, row)
        result.has_tools_column |= bool(own_tools)
        if isinstance(solution, list) or (
            isinstance(prompt, list) and any("tool_calls" in each for each in prompt)
        ):
            renderer.require_calls()
        # The prompt and the answer are not stored twice. `PromptTable.columns` puts them back.
        apart = {layout.prompt: prompt, layout.answer: answer}
        rest = {k: v for k, v in row.items() if k != "prompt" and (v is None or apart.get(k) != v)}
        if self._needs.tests_columns:
            # The template may have buried the code that the tests need.
            if starter := starter_code(as_read, row.get("entry_point")):
                rest[STARTER_COLUMN] = starter
            if None in (read_suite(row, name) for name in self._needs.tests_columns):
                result.note("no_tests", place)
        if isinstance(solution, list):
            rest[SOLUTION_TURNS], solution = solution, transcript(solution)
        text, is_chat = (prompt, False) if isinstance(prompt, str) else (_ENCODE(prompt), True)
        return prompt, _Stored(
            self._identity(prompt, row, own_tools), text, is_chat, answer, solution, _ENCODE(rest)
        )

    def _is_kept(self, result: PromptSet, place: str, row: Row, prompt: Prompt, stored: _Stored) -> bool:
        identity, answer = stored.prompt_id, stored.answer
        if identity in self._in_tests:
            result.note("in_test_set", place)
            return False
        if identity in self._seen:
            result.note("duplicate", place)
            if self._seen[identity] != hash(answer):
                warning = f"{result.source}, {place} {different_golds(row, result.layout)}"
                result.warnings.setdefault("different golds", warning)
            return False
        is_unreadable = result.layout.answer is not None and not self._is_readable(answer)
        result.has_answers |= bool(answer and answer.strip())
        if is_unreadable:
            result.note("unreadable_gold", place)
        elif answer and self._needs.gold == "math_answer" and _DECIMAL_COMMA.fullmatch(answer):
            result.note("comma_gold", place)
        if not self._lengths.fits(prompt, self._lengths.renderer.tools_of(row)):
            result.note("too_long", place)
            return False
        return not is_unreadable or self._needs.keeps_unreadable

    def _chunks(self, result: PromptSet, rows: Rows, template: Template) -> Iterator[list[_Stored]]:
        chunk: list[_Stored] = []
        size, suspects = 0, suspect_columns(result.columns, result.layout)
        for place, row in rows:
            result.rows += 1
            try:
                if (found := self._stored(result, place, row, template)) is None:
                    continue
                prompt, stored = found
                if (own_size := stored.size) > 6 * MAX_ROW_CHARACTERS:
                    raise RowError("is too large. Shorten or remove the row")
                is_kept = self._is_kept(result, place, row, prompt, stored)
            except UnicodeError as error:
                raise UserError(
                    f"{result.source}, {place} has half of a surrogate pair. Fix the text."
                ) from error
            except RowError as error:
                raise UserError(f"{result.source}, {place} {error}.") from error
            for name, warning in list(missing_parts(prompt, row, suspects)) if suspects else ():
                result.warnings[name] = f"{result.source}, {place} {warning}"
                suspects.remove(name)
            if is_kept:
                self._seen[stored.prompt_id] = hash(stored.answer)
                chunk.append(stored)
                size += own_size
            if len(chunk) == _CHUNK_ROWS or size > _CHUNK_CHARACTERS:
                yield chunk
                chunk, size = [], 0
        yield chunk

    def read_test_sets(self, sources: dict[str, Source]) -> dict[str, PromptSet]:
        """Read the test sets, which may share prompts with each other.

        Call this first: the training set is then read without any prompt that a test set has.
        """
        sets = {}
        seen: set[str] = set()
        for name, source in sources.items():
            sets[name] = self.read(source, "test")
            seen.update(self._seen)
            self._seen = {}
            self._copies.clear()
        self._in_tests = seen
        return sets

    def leave_out(self, prompt_ids: Iterable[str]) -> None:
        """Treat these prompts as those of one more test set."""
        self._in_tests.update(prompt_ids)

    def read(self, source: Source, split: str) -> PromptSet:
        """Read a source. `split` is the one to take if it has several and names none."""
        data = self._data
        chosen = source.prompt_column or data.prompt_column, source.answer_column or data.answer_column
        columns, rows = first_rows(source, split, *chosen)
        if self._needs.has_environment and not (chosen[0] or columns.pick(PROMPT_NAMES)):
            columns = Columns([dict.fromkeys(columns.names) | columns.first | {"prompt": ""}], columns.where)
            rows = ((place, row | {"prompt": ""}) for place, row in rows)
        layout = ColumnRoles.of(columns, *chosen, self._needs.needs_gold)
        for name in self._needs.tests_columns:
            if (found := columns.pick([], name, "the `column` of unit_tests")) != name:
                raise UserError(f"{columns}, but not {name!r}. Set the `column` of unit_tests to {found!r}.")
        result = PromptSet(describe(source), layout, columns.names, weight=source.weight)
        template = template_of(source.prompt_template or data.prompt_template, columns, layout.answer)
        for chunk in filter(None, self._chunks(result, rows, template)):
            result.batches.append(pa.record_batch(list(zip(*chunk, strict=True)), schema=SCHEMA))
        return result
