"""Noticing that a prompt lacks a part of its problem, which the row has in another column."""

from collections.abc import Iterator

from ..core.prompts import Prompt, as_text
from .columns import ColumnRoles, Row, folded
from .prompt_templates import as_lines

_CHOICES = {
    "options",
    "choices",
    "answer_choices",
    "answer_options",
    "candidates",
    "endings",
    "選択肢",
    "选项",
}
_CHOICES |= {"a", "option_a", "choice_a", "opa", "answera", "choice0", "option1", "ending0"}
_STORIES = {"body", "context", "passage", "story", "article", "paragraph", "document", "premise", "table"}
_MEDIA = {"image", "images", "video", "videos", "audio", "audios", "decoded_image", "image_path", "image_url"}
_COMPARED_CHARACTERS = 60


def _squeezed(text: str) -> str:
    return "".join(text.split())


def suspect_columns(names: list[str], layout: ColumnRoles) -> list[str]:
    """Return the columns whose names say that they may hold a part of the problem."""
    return [name for name in names if name not in layout and folded(name) in _CHOICES | _STORIES | _MEDIA]


def missing_parts(prompt: Prompt, row: Row, suspects: list[str]) -> Iterator[tuple[str, str]]:
    """Yield each suspect column that the prompt lacks, with a warning that follows the row's place."""
    for name in filter(row.get, suspects):
        if folded(name) in _MEDIA:
            yield name, f"has {name!r}, but only text can be trained on. Remove the rows that need more."
            continue
        # A label such as "A. " may be written in another way, so only the end is looked for.
        ends = (
            _squeezed(line.partition(". ")[2] or line)[-_COMPARED_CHARACTERS:] for line in as_lines(row[name])
        )
        shown = _squeezed(as_text(prompt))
        if not all(end in shown for end in ends):
            what = "choices" if folded(name) in _CHOICES else "text"
            template = f"{{prompt}}\\n{{{name}}}" if what == "choices" else f"{{{name}}}\\n{{prompt}}"
            cure = f'If the model needs it, set data.prompt_template, as in "{template}".'
            yield name, f"has {what} in {name!r}, and its prompt does not show that column. {cure}"


def different_golds(row: Row, layout: ColumnRoles) -> str:
    """Return the warning for a row with an earlier row's prompt and another reference answer."""
    others = [repr(name) for name, value in row.items() if name not in layout and isinstance(value, str)]
    cure = (
        f" If {' or '.join(others)} belongs in the prompt, add it with data.prompt_template."
        if others
        else ""
    )
    return f"has the prompt of an earlier row and another reference answer, so it was left out.{cure}"
