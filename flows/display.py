"""Notices, the table of a run's rounds, and the report of `check`."""

import logging
import re
from datetime import timedelta
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from grpo_flow.storage.status import RoundSummary, Status

# Without markup, so that brackets in a path or a prompt stay text.
console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


def printable(text: str) -> str:
    """With control characters spelt out, so that a prompt or a model's output cannot drive the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda found: ascii(found[0])[1:-1], text)


class NoticeHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        is_warning = record.levelno >= logging.WARNING
        console.print(
            ("Warning: " if is_warning else "") + printable(record.getMessage()),
            style="yellow" if is_warning else None,
        )


def figure(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)


def _reward_model(summary: RoundSummary) -> str:
    if summary.reward_model_trained is None:
        return "-"
    before = figure(summary.auc_before, ".2f")
    return (
        f"{before} > {figure(summary.auc_after, '.2f')}" if summary.reward_model_trained else f"{before} kept"
    )


def print_status(status: Status) -> None:
    output = Console(markup=False, emoji=False, highlight=False)
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    headings = ["round", "reward", "train\naccuracy", "KL", "held-out\naccuracy", "reward-model\nAUC"]
    for heading in [*headings, "unverified\nsignal", "time"]:
        table.add_column(heading, justify="right")
    for summary in status.rounds:
        table.add_row(
            str(summary.round),
            figure(summary.reward, ".3f"),
            figure(summary.train_accuracy, ".1%"),
            figure(summary.kl, ".4f"),
            figure(summary.heldout_accuracy, ".1%"),
            _reward_model(summary),
            figure(summary.unverified_signal, ".0%"),
            str(timedelta(seconds=round(summary.seconds))),
        )
    if status.rounds:
        output.print(table)
    lines = [
        f"{status.run}: {status.state}, {status.rounds_done} of {status.rounds_planned} rounds, "
        f"{status.steps_done} steps",
        status.weights_digest and f"weights digest: {status.weights_digest}",
        status.error,
    ]
    output.print(printable("\n".join(filter(None, lines))), soft_wrap=True)


def describe_check(report: dict[str, Any]) -> str:
    layout = ", ".join(f"{role} {name!r}" for role, name in report["train"]["layout"].items() if name)
    lines = [*report["summary"], f"Columns: {layout}.", f"Rewards: {', '.join(report['rewards'])}."]
    if report["rendered_prompt"] is not None:
        rule = "-" * 60
        lines += [f"First prompt as the model sees it ({report['rendered_prompt_tokens']} tokens):", rule]
        lines += [report["rendered_prompt"], rule]
    for title, key in (("Memory", "memory_gb"), ("Disk", "disk_gb")):
        parts = dict(report["estimate"][key])
        total = parts.pop("total")
        shown = ", ".join(
            f"{name.replace('_', ' ')} {size:.1f}" for name, size in parts.items() if size >= 0.05
        )
        lines.append(f"{title}, estimated: {total:.1f} GB" + (f" ({shown})." if shown else "."))
    return printable("\n".join([*lines, *(f"Warning: {warning}" for warning in report["warnings"])]))
