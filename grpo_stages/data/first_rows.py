"""Opening a source of rows, and learning its columns from the first of them."""

from itertools import chain, islice

from ...storage import UserError
from ..config import Source
from ..core.log import log
from ..core.text_files import name_guess
from .columns import PROMPT_NAMES, Columns, is_column_name, lookup
from .readers.rows import Rows
from .readers.sources import describe, guess_encoding, read_rows


def first_rows(source: Source, split: str, *chosen: str | None) -> tuple[Columns, Rows]:
    """Return the columns of the first 1,000 rows, and an iterator over all rows.

    `chosen` are the column names that the caller expects, with the prompt's first. If a file's encoding had
    to be guessed and is not Unicode, a warning shows how its prompts read.
    """
    guess = guess_encoding(source)
    source = source.model_copy(update={"encoding": guess or source.encoding})
    rows = read_rows(source, split, lambda text: is_column_name(text, *chosen))
    first = list(islice(rows, 1000))
    if not first:
        raise UserError(f"{describe(source)} has no rows. Give it at least one, below a header if it is CSV.")
    columns = Columns([row for _, row in first], describe(source))
    if guess and not guess.startswith("utf"):
        column = chosen[0] if chosen[0] in columns.names else columns.pick(PROMPT_NAMES)
        prompts = [repr(lookup(row, column) or row)[:200] for _, row in first]
        telling = next((prompt for prompt in prompts if not prompt.isascii()), prompts[0])
        shown = f"Its first prompt reads {prompts[0]}" + (
            "." if telling == prompts[0] else f", and a later one {telling}."
        )
        log.warning("%s", name_guess(describe(source), guess, shown, "set `encoding` beside its `path`, or "))
    return columns, chain(first, rows)
