"""Building the train and test tables from the data settings, and counting the rows that were left out."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Literal, Self

import pyarrow as pa
import pyarrow.compute as pc

from ...storage import UserError
from ...storage.schemas import SCHEMAS
from ..config import Config, Data, Section, Source, added
from ..core.conversations import transcript
from ..core.prompts import Prompt, as_messages, prompt_id
from ..core.text_files import MAX_ROW_CHARACTERS
from .columns import PROMPT_NAMES, ColumnRoles, Columns, Row, RowError
from .first_rows import first_rows
from .lengths import LengthCheck
from .readers.rows import Rows, as_typed
from .readers.sources import describe
from .rendering import Renderer
from .suites import STARTER_COLUMN, read_suite, starter_code
from .tool_columns import schemas_in

AnswerCheck = Callable[[str | None], object]  # Its result is true if the gold answer can be read.
PREVIEW_ROWS = 20
SOLUTION_TURNS = "solution_messages"  # The key under which a row keeps a solution that calls tools.
_CHUNK_ROWS = 8192
_SCHEMA = SCHEMAS["prompts"]["train"]
# The first alternative consumes a LaTeX command, so that its braces are not taken for a placeholder.
_PLACEHOLDER = re.compile(r"\\[A-Za-z]+(?:\{\w*\})+|\{([^\W\d]\w*)\}")
_DECIMAL_COMMA = re.compile(r"\s*-?[\d. \xa0]*\d,(\d\d?|\d{4,})\s*")
_ENCODE = json.JSONEncoder(default=str).encode
PROBLEMS = {
    "empty": "empty",
    "duplicate": "duplicate",
    "in_test_set": "also in the test set",
    "too_long": "too long",
    "unreadable_gold": "with an unreadable gold answer",
    "no_tests": "without tests",
    "comma_gold": "with a gold answer such as 1,5, which is kept and read as a list, not as a decimal",
}


class PromptNeeds(Section):
    """What the rest of the config asks of the prompts."""

    gold: Literal["math_answer", "exact_match"]  # The reward whose check reads the gold answers.
    needs_gold: bool  # Whether there must be a column of gold answers.
    keeps_unreadable: bool  # Whether some reward can score a prompt whose gold answer is unreadable.
    needs_solutions: bool
    max_new_tokens: int
    evaluation_prompts: int
    tests_columns: tuple[str, ...] = added(())  # The columns that hold unit tests.
    has_environment: bool = added(False)  # Its `reset` reads the whole row, and may supply the prompt.

    @classmethod
    def of(cls, config: Config) -> Self:
        """Work out the needs from a config's rewards, reward model, method, warm start and evaluation."""
        kinds = {reward.kind for reward in config.rewards}
        by_gold = kinds & {"math_answer", "exact_match"}
        needs_labels = config.reward_model and config.reward_model.pairs is None
        unlabelled = config.acting_judge is None and (needs_labels or config.algorithm.recipe.needs_verdicts)
        return cls(
            gold="exact_match" if by_gold == {"exact_match"} else "math_answer",
            needs_gold=bool(by_gold or unlabelled),
            keeps_unreadable=not by_gold
            or bool(kinds & {"function", "unit_tests", "environment"})
            or len(by_gold) > 1,
            needs_solutions=config.sft is not None or config.algorithm.recipe.data == "solutions",
            max_new_tokens=config.sampling.max_new_tokens,
            evaluation_prompts=config.evaluation.max_prompts,
            tests_columns=tuple(dict.fromkeys(each.column for each in config.unit_tests)),
            has_environment=config.environment is not None,
        )


@dataclass
class PromptSet:
    """The prompts kept from one source, with a count of the rows read and of the problems found."""

    source: str
    layout: ColumnRoles
    columns: list[str]
    rows: int = 0
    has_tools_column: bool = False
    problems: Counter[str] = field(default_factory=Counter)
    first_problem: dict[str, str] = field(default_factory=dict)
    preview: list[dict[str, Any]] = field(default_factory=list)
    batches: list[pa.RecordBatch] = field(default_factory=list)

    @property
    def table(self) -> pa.Table:
        """The kept prompts, as one Arrow table in the stored schema."""
        return pa.Table.from_batches(self.batches, _SCHEMA)

    def note(self, problem: str, place: str) -> None:
        """Count a problem, which is a key of `PROBLEMS`, and remember where it first occurred."""
        self.problems[problem] += 1
        self.first_problem.setdefault(problem, place)

    def describe_problems(self) -> str:
        """Return the problems as text, such as "3 duplicate (first at line 7)"."""
        counts = self.problems.items()
        return ", ".join(
            f"{count} {PROBLEMS[name]} (first at {self.first_problem[name]})" for name, count in counts
        )

    def summary(self) -> dict[str, Any]:
        """Return the counts and the column roles, as the manifest of the `prompts` stage stores them."""
        counts = {name: self.problems[name] for name in PROBLEMS}
        return {"rows": self.rows, "kept": self.table.num_rows, **counts, "layout": self.layout._asdict()}


def _template(template: str | None, columns: Columns, gold: str | None) -> Callable[[Prompt, Row], Prompt]:
    """Return a function that applies `data.prompt_template` to a prompt and its row.

    It fills `{prompt}` and `{column}` in one pass, and leaves other braces, as in LaTeX, alone. In a chat
    prompt it changes only the last user message.
    """
    if template is None:
        return lambda prompt, _: prompt
    names = {"prompt", *columns.names}
    if not names & set(_PLACEHOLDER.findall(template)):
        raise UserError(f"data.prompt_template has no {{prompt}}, nor another column in braces. {columns}.")

    if gold in _PLACEHOLDER.findall(template):
        raise UserError(
            f"data.prompt_template has {{{gold}}}, which would show the model the gold answer. Remove it."
        )

    def fill(text: str, row: Row) -> str:
        values = row | {"prompt": text}
        return _PLACEHOLDER.sub(
            lambda m: (as_typed(values.get(m[1])) or "") if m[1] in names else m[0], template
        )

    def apply(prompt: Prompt, row: Row) -> Prompt:
        if isinstance(prompt, str):
            return fill(prompt, row)
        last = max((index for index, message in enumerate(prompt) if message["role"] == "user"), default=None)
        return [m | {"content": fill(m["content"], row)} if i == last else m for i, m in enumerate(prompt)]

    return apply


class _Reader:
    def __init__(
        self, data: Data, needs: PromptNeeds, lengths: LengthCheck, is_readable: AnswerCheck
    ) -> None:
        self._data, self._needs, self._lengths = data, needs, lengths
        self._is_readable = is_readable
        self._splits: dict[str, str] = {}  # Id of each prompt seen -> its split.

    def _kept(
        self, result: PromptSet, split: str, rows: Rows, template: Callable[[Prompt, Row], Prompt]
    ) -> Iterator[tuple[Any, ...]]:
        layout, renderer = result.layout, self._lengths.renderer
        copies: Counter[str] = Counter()
        for place, row in rows:
            try:
                own_tools = schemas_in(row.get("tools"))
                learns_calls = bool(renderer.tools or (own_tools and self._needs.needs_solutions))
                as_read, answer, solution = layout.read(row, learns_calls)
                result.rows += 1
                if result.rows <= PREVIEW_ROWS:
                    result.preview.append({"prompt": as_read, "answer": answer})
                is_empty = not any(message["content"].strip() for message in as_messages(as_read))
                if is_empty and not (self._needs.has_environment and as_read != []):
                    result.note("empty", place)
                    continue
                prompt = template(as_read, row)
                tools = renderer.tools_of(row)
                has_calls = isinstance(prompt, list) and any("tool_calls" in each for each in prompt)
                if has_calls or isinstance(solution, list):
                    renderer.require_calls()
                result.has_tools_column |= bool(own_tools)
                identity = prompt_id(prompt, *(own_tools or ()))
                if self._needs.has_environment:  # It may make another task of each copy of a row.
                    copies[whole := prompt_id(prompt, row)] += 1
                    identity = prompt_id(whole, copies[whole])
                # The prompt and the answer are not stored twice. `PromptTable.columns` puts them back.
                stored = {layout.prompt: prompt, layout.answer: answer}
                rest = {k: v for k, v in row.items() if k != "prompt" and (v is None or stored.get(k) != v)}
                if self._needs.tests_columns:
                    # The template may have buried the code that the tests need.
                    if starter := starter_code(as_read, row.get("entry_point")):
                        rest[STARTER_COLUMN] = starter
                    if None in (read_suite(row, name) for name in self._needs.tests_columns):
                        result.note("no_tests", place)
                if isinstance(solution, list):
                    rest[SOLUTION_TURNS], solution = solution, transcript(solution)
                others = _ENCODE(rest)
                text = prompt if isinstance(prompt, str) else _ENCODE(prompt)
                if len(text) + len(others) + len(f"{answer}{solution}".encode()) > 6 * MAX_ROW_CHARACTERS:
                    raise RowError("is too large. Shorten or remove the row")
            except UnicodeError as error:
                raise UserError(
                    f"{result.source}, {place} has half of a surrogate pair. Fix the text."
                ) from error
            except RowError as error:
                raise UserError(f"{result.source}, {place} {error}.") from error
            if identity in self._splits:
                result.note("duplicate" if self._splits[identity] == split else "in_test_set", place)
                continue
            is_unreadable = layout.answer is not None and not self._is_readable(answer)
            if is_unreadable:
                result.note("unreadable_gold", place)
            elif answer and self._needs.gold == "math_answer" and _DECIMAL_COMMA.fullmatch(answer):
                result.note("comma_gold", place)
            if not self._lengths.fits(prompt, tools):
                result.note("too_long", place)
            elif not is_unreadable or self._needs.keeps_unreadable:
                self._splits[identity] = split
                yield identity, text, not isinstance(prompt, str), answer, solution, others

    def read_test_sets(self, sources: dict[str, Source]) -> dict[str, PromptSet]:
        """Read the test sets, which may share prompts with each other.

        Call this first: the training set is then read without any prompt that a test set has.
        """
        sets = {}
        seen: dict[str, str] = {}
        for name, source in sources.items():
            self._splits = {}
            sets[name] = self.read(source, "test")
            seen |= self._splits
        self._splits = seen
        return sets

    def read(self, source: Source, split: str) -> PromptSet:
        data = self._data
        columns, rows = first_rows(source, split, data.prompt_column, data.answer_column)
        if self._needs.has_environment and not (data.prompt_column or columns.pick(PROMPT_NAMES)):
            columns = Columns([dict.fromkeys(columns.names) | columns.first | {"prompt": ""}], columns.where)
            rows = ((place, row | {"prompt": ""}) for place, row in rows)
        layout = ColumnRoles.of(columns, data.prompt_column, data.answer_column, self._needs.needs_gold)
        for name in self._needs.tests_columns:
            if (found := columns.pick([], name, "the `column` of unit_tests")) != name:
                raise UserError(f"{columns}, but not {name!r}. Set the `column` of unit_tests to {found!r}.")
        result = PromptSet(describe(source), layout, columns.names)
        kept = self._kept(result, split, rows, _template(data.prompt_template, columns, layout.answer))
        while chunk := list(islice(kept, _CHUNK_ROWS)):
            result.batches.append(pa.record_batch(list(zip(*chunk, strict=True)), schema=_SCHEMA))
        return result


@dataclass
class PromptSets:
    """A run's training prompts, its main test set if it has one, and its named test sets."""

    train: PromptSet
    test: PromptSet | None
    held_out: bool  # Whether the test set was split off the training prompts.
    max_prompt_tokens: int
    longest_prompt: int
    shortage: str | None  # Why training cannot start with so few prompts.
    test_sets: dict[str, PromptSet]

    def describe(self) -> Iterator[str]:
        """Yield a line for each set, with its size, its source and the problems found."""
        named = ((f"Test set {name}", prompts) for name, prompts in self.test_sets.items())
        for split, prompts in (("Train", self.train), ("Test", self.test), *named):
            if prompts is not None:
                origin = (
                    "held out of" if split == "Test" and self.held_out else f"from {prompts.rows:,} rows of"
                )
                problems = f" Found {prompts.describe_problems()}." if prompts.problems else ""
                yield f"{split}: {prompts.table.num_rows:,} prompts {origin} {prompts.source}.{problems}"


def _hold_out(train: PromptSet, count: int) -> PromptSet:
    """Move the `count` prompts with the highest ids out of `train`, and return them as a test set.

    Ids are hashes, so the choice is as good as random and does not depend on the order of the rows.
    """
    ids = train.table["prompt_id"]
    threshold = pc.min(ids.take(pc.top_k_unstable(ids, count)))
    test = PromptSet(train.source, train.layout, train.columns, rows=count)
    for index, batch in enumerate(train.batches):
        is_test = pc.greater_equal(batch["prompt_id"], threshold)
        test.batches.append(batch.filter(is_test))
        train.batches[index] = batch.filter(pc.invert(is_test))
    return test


def load_prompt_sets(
    data: Data, needs: PromptNeeds, renderer: Renderer, context_length: int, is_readable: AnswerCheck
) -> PromptSets:
    """Read and filter every prompt set. If evaluation needs a test set and has none, hold one out.

    Too few usable prompts do not raise an error here. The result's `shortage` reports them.
    """
    limit = min(data.max_prompt_tokens, context_length - needs.max_new_tokens)
    if limit < 1:
        raise UserError(
            f"The model's usable context is {context_length} tokens. Lower sampling.max_new_tokens."
        )
    lengths = LengthCheck(renderer, limit)
    reader = _Reader(data, needs, lengths, is_readable)
    others = reader.read_test_sets(({"test": data.test} if data.test else {}) | data.test_sets)
    test = others.pop("test", None)
    train = reader.read(data.train, "train")
    table = train.table
    if needs.needs_solutions and pc.coalesce(table["solution"], table["answer"]).null_count:
        raise UserError(
            f"`sft` needs a solution or answer for every prompt of {train.source}. Add them, or set sft=null."
        )

    shortage = None
    for prompts in (train, *([test, *others.values()] if needs.evaluation_prompts else ())):
        if prompts is not None and not prompts.batches:
            shortage = (
                f"{prompts.source} has no usable prompt: {prompts.describe_problems()}. "
                f"Prompts may have {limit} tokens (data.max_prompt_tokens), "
                "and gold answers that are not maths need the exact_match reward."
            )
    held_out = bool(test is None and needs.evaluation_prompts and not shortage)
    if held_out and table.num_rows < 2:
        shortage = (
            "One prompt is too few to hold any out. "
            "Add prompts, give data.test, or set evaluation.max_prompts=0."
        )
    elif held_out:
        count = min(needs.evaluation_prompts, max(1, table.num_rows // 10))
        del table  # This lets each batch be freed as it is split.
        test = _hold_out(train, count)
    longest = limit if needs.has_environment else lengths.longest
    return PromptSets(train, test, held_out and not shortage, limit, longest, shortage, others)
