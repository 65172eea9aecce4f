"""Publishing results in the Prefect UI, as its artifacts.

Prefect's own tables never wrap a cell, so ours are HTML within a markdown artifact. Prefect renders markdown
and descriptions without escaping them. So text from a user or a model goes only through `show_table`.
"""

import html
import re
from collections.abc import Sequence

from prefect import artifacts

from ...grpo_stages.operations.evaluation.results import Evaluation
from ...storage import Audit, Comparison, Row, RunFolder
from ...storage.files import hash_value
from .display import place_of, printable
from .heldout import describe_difference, figure_parts, name_of

SHOWN_DIGITS = 16  # Of a digest, where the page has no room for it all. The log has the rest.
LONGEST_WORD = 40  # A longer one is broken, so that it does not make its table wider than the page.


def key_of(run: str, what: str) -> str:
    """Return the key of a run's artifact, which the UI also shows as its title.

    A key can hold only a-z, digits and dashes. So it ends in a hash, which tells any two runs apart.
    """
    folder = RunFolder(run)
    name = re.sub(r"[^a-z0-9]+", "-", folder.path.name.lower()).strip("-")[:60]
    made_at = str(folder.record().created_at) if folder.exists() else None
    return f"{name or 'run'}-{what}-{hash_value([str(folder), made_at])[:6]}"


def _cell(value: object) -> str:
    """Return a value as HTML on one line. A blank line would end the HTML, and let markdown in again."""
    text = re.sub(rf"[^ \n]{{{LONGEST_WORD}}}(?=\S)", "\\g<0>\n", printable(str(value)))
    return f"<td>{'<br>'.join(map(html.escape, text.splitlines()))}</td>"


def show_table(rows: Sequence[Row], run: str, what: str, description: str) -> None:
    """Publish a table about a run. The keys of its rows are its headings, and its cells stay text."""
    head = "".join(f"<th>{name}</th>" for row in rows[:1] for name in row)
    body = "".join(f"<tr>{''.join(map(_cell, row.values()))}</tr>" for row in rows)
    table = f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"
    artifacts.create_markdown_artifact(table, key_of(run, what), description)


def show_comparison(comparison: Comparison, into: str) -> None:
    """Publish a table of how the rerun in the folder `into` differs from the original."""
    changes = [(f"setting {key}", f"{old!r} -> {new!r}") for key, (old, new) in comparison.settings.items()]
    changes += [(each.place, each.description) for each in comparison.differences]
    if comparison.identical:
        changes.append(("every file", "identical"))
    rows = [{"what": what, "change": change} for what, change in changes]
    show_table(rows, into, "difference", "How the rerun differs from the original")


def show_evaluation(result: Evaluation) -> None:
    """Publish a table of an evaluation's figures, and of the difference if it compared two models."""
    rows = [
        {
            "model": name_of(each),
            "test set": name,
            "prompts": figures["prompts"],
            "figure": figure,
            "value": value,
        }
        for each in filter(None, (result, result.other))
        for name, figures in ({"test": each.model_dump()} | each.model_dump()["test_sets"]).items()
        for figure, value in figure_parts(figures)
    ]
    about = describe_difference(result.difference) if result.difference else "The evaluation's figures"
    show_table(rows, result.model, "evaluation", about)


def show_audit(audit: Audit) -> None:
    """Publish a table of the audit's findings, cut to 200 rows."""
    counts = f"{audit.artifacts} artifacts checked, {audit.recomputed} recomputed"
    findings = [
        ("sound" if audit.sound else "broken", "the run", counts),
        *(("broken", place_of(each), each.message) for each in audit.broken),
        *(("made from a broken artifact", address, "") for address in audit.dependents),
        *(("not reproducible here", each.address, each.message) for each in audit.not_reproducible_here),
        *(("note", "", note) for note in audit.notes),
    ]
    rows = [{"finding": finding, "where": where, "detail": detail} for finding, where, detail in findings]
    show_table(rows[:200], audit.run, "audit", "The audit's findings")
