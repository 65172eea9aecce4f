"""Loading and filtering a run's train and test prompts, before any model is loaded."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

import pyarrow.compute as pc

from ...storage import UserError
from ..config import Data
from .lengths import LengthCheck
from .prompt_needs import PromptNeeds
from .prompt_reader import AnswerCheck, PromptReader
from .prompt_set import PromptSet, mixed
from .rendering import Renderer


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

    @property
    def all(self) -> list[PromptSet]:
        """The training set and every test set."""
        return [each for each in (self.train, self.test, *self.test_sets.values()) if each]

    def describe(self) -> Iterator[str]:
        """Yield a line for each set, with its size, its source and the problems found."""
        yield from self.train.describe("Train") if self.train is not self.test else ()
        if self.test and self.held_out:
            yield f"Test: {self.test.table.num_rows:,} prompts held out of {self.test.source}."
        elif self.test:
            yield from self.test.describe("Test")
        for name, prompts in self.test_sets.items():
            yield from prompts.describe(f"Test set {name}")

    @property
    def warnings(self) -> list[str]:
        """What seems to be missing from the prompts."""
        emptied = (
            name for name, part in self.train.parts.items() if part.batches and not part.table.num_rows
        )
        return [
            *(warning for each in self.all for warning in each.warnings.values()),
            *(
                f"Every prompt of {name} was held out, so none is trained on. Give data.test."
                for name in emptied
            ),
        ]


def _why_empty(prompts: PromptSet, limit: int) -> str:
    if prompts.problems["unreadable_gold"] and not prompts.has_answers:
        others = ", ".join(repr(name) for name in prompts.columns if name not in prompts.layout) or "none"
        return (
            f"The column {prompts.layout.answer!r} of {prompts.source} is empty. Fill it, or pick the "
            f"reference answer with data.answer_column. The other columns are: {others}."
        )
    return (
        f"{prompts.source} has no usable prompt: {prompts.describe_problems()}. "
        f"Prompts may have {limit} tokens (data.max_prompt_tokens), "
        "and reference answers that are not maths need the exact_match reward."
    )


def load_prompt_sets(
    data: Data,
    needs: PromptNeeds,
    renderer: Renderer,
    context_length: int,
    is_readable: AnswerCheck,
    held_ids: Collection[str] = (),
) -> PromptSets:
    """Read and filter every prompt set. If evaluation needs a test set and has none, hold one out.

    `held_ids` are those of a test set that was held out earlier, and that the caller keeps.
    Too few usable prompts do not raise an error here. The result's `shortage` reports them.
    """
    limit = min(data.max_prompt_tokens, context_length - needs.max_new_tokens)
    if limit < 1:
        raise UserError(
            f"The model's usable context is {context_length} tokens. Lower sampling.max_new_tokens."
        )
    lengths = LengthCheck(renderer, limit)
    reader = PromptReader(data, needs, lengths, is_readable)
    others = reader.read_test_sets(({"test": data.test} if data.test else {}) | data.test_sets)
    test = others.pop("test", None)
    if test and needs.is_evaluation:
        shortage = None if test.batches else _why_empty(test, limit)
        return PromptSets(
            test, test, False, limit, limit if needs.has_environment else lengths.longest, shortage, others
        )
    reader.leave_out(held_ids)
    sources = {name: reader.read(source, "train") for name, source in data.train_sources.items()}
    train = mixed(sources)
    table = train.table
    if needs.needs_solutions and pc.coalesce(table["solution"], table["answer"]).null_count:
        raise UserError(
            f"`sft` needs a solution or answer for every prompt of {train.source}. Add them, or set sft=null."
        )

    shortage = None
    for prompts in (*sources.values(), *([test, *others.values()] if needs.evaluation_prompts else ())):
        if prompts is not None and not prompts.batches:
            shortage = _why_empty(prompts, limit)
    held_out = bool(test is None and needs.evaluation_prompts and not shortage and not held_ids)
    if held_out and table.num_rows < 2:
        shortage = (
            "One prompt is too few to hold any out. "
            "Add prompts, give data.test, or set evaluation.max_prompts=0."
        )
    elif held_out:
        count = min(needs.evaluation_prompts, max(1, table.num_rows // 10))
        del table  # This lets each batch be freed as it is split.
        test = train.hold_out(count)
    longest = limit if needs.has_environment else lengths.longest
    return PromptSets(train, test, held_out and not shortage, limit, longest, shortage, others)
