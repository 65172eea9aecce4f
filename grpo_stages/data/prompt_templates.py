"""Filling `data.prompt_template` with a row's prompt and columns."""

import re
from collections.abc import Callable
from typing import Any

from ...storage import UserError
from ..core.prompts import Prompt
from .columns import Columns, Row
from .readers.rows import as_typed

# The first alternative consumes a LaTeX command, so that its braces are not taken for a placeholder.
_PLACEHOLDER = re.compile(r"\\[A-Za-z]+(?:\{\w*\})+|\{([^\W\d]\w*)\}")
Template = Callable[[Prompt, Row], Prompt]


def as_lines(value: Any) -> list[str]:
    """Return a cell as lines of text. Each item of a list has a line, and a labelled choice has its label."""
    if isinstance(value, list) and all(
        isinstance(each, dict) and {"label", "text"} <= each.keys() for each in value
    ):
        value = {each["label"]: each["text"] for each in value}
    if isinstance(value, dict) and value.keys() == {"label", "text"} and isinstance(value["text"], list):
        value = dict(zip(value["label"], value["text"], strict=False))
    if isinstance(value, dict) and all(len(str(label)) == 1 for label in value):
        return [f"{label}. {as_typed(text)}" for label, text in value.items() if text is not None]
    if isinstance(value, list) and not any(isinstance(each, list | dict) for each in value):
        return [as_typed(each) or "" for each in value]
    return [as_typed(value) or ""]


def template_of(template: str | None, columns: Columns, gold: str | None) -> Template:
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
            f"data.prompt_template has {{{gold}}}, which shows the model the reference answer. Remove it."
        )

    def fill(text: str, row: Row) -> str:
        values = row | {"prompt": text}
        return _PLACEHOLDER.sub(
            lambda m: "\n".join(as_lines(values.get(m[1]))) if m[1] in names else m[0], template
        )

    def apply(prompt: Prompt, row: Row) -> Prompt:
        if isinstance(prompt, str):
            return fill(prompt, row)
        last = max((index for index, message in enumerate(prompt) if message["role"] == "user"), default=None)
        return [m | {"content": fill(m["content"], row)} if i == last else m for i, m in enumerate(prompt)]

    return apply
