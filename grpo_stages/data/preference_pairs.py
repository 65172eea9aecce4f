"""Reading preference pairs (a chosen and a rejected reply) in TRL's layouts."""

import os
from collections.abc import Iterator
from typing import Any

from ...storage import UserError
from ..config import Source
from ..core.prompts import Prompt, prompt_columns
from .columns import PROMPT_NAMES, Columns, Row, RowError, as_prompt, lookup, reply_text
from .first_rows import first_rows
from .readers.rows import Rows


def _pair(prompt: Any, chosen: Prompt, rejected: Prompt) -> tuple[Prompt, str | None, str | None]:
    if isinstance(chosen, list) and len(chosen) > 1:  # Each side is a whole conversation.
        return chosen[:-1], reply_text(chosen), reply_text(rejected)
    if prompt is None and isinstance(chosen, str) and isinstance(rejected, str):  # Both include the prompt.
        stem = os.path.commonprefix([chosen, rejected])  # noqa: RUF071 (these are texts, not paths)
        shared = max(stem.rfind(" "), stem.rfind("\n"), 0)  # Do not split in the middle of a word.
        return stem[:shared], chosen[shared:], rejected[shared:]
    return as_prompt(prompt), reply_text(chosen), reply_text(rejected)


def pairs_in(columns: Columns, rows: Rows) -> Iterator[tuple[str, Row]]:
    """Yield each row's place, and its pair as a row of the `pairs` table.

    If there is no prompt column, the prompt is the beginning that the two replies share.
    """
    names = [columns.pick(PROMPT_NAMES[:1]), columns.pick([["chosen"]]), columns.pick([["rejected"]])]
    if None in names[1:]:
        raise UserError(f"{columns}. Preference pairs need `chosen` and `rejected`.")
    for place, row in rows:
        given, better, worse = (lookup(row, name) for name in names)
        try:
            if better is None or worse is None:
                raise RowError("lacks a reply. Give both `chosen` and `rejected`")
            prompt, chosen, rejected = _pair(given, as_prompt(better), as_prompt(worse))
            if not prompt:
                raise RowError("has no prompt. Give `prompt`, or begin both replies with it")
        except RowError as error:
            raise UserError(f"{columns.where}, {place} {error}.") from error
        yield place, prompt_columns(prompt) | {"chosen": chosen or "", "rejected": rejected or ""}


def read_pairs(source: Source) -> list[Row]:
    """Read a source as rows of the `pairs` table."""
    return [pair for _, pair in pairs_in(*first_rows(source, "train", "chosen", "rejected"))]


def as_labels(pair: Row, name: str) -> list[Row]:
    """Return a pair as a group of two rollouts, with the labels 1 and 0. `name` is the group's id."""
    shared = {key: pair[key] for key in ("prompt_id", "prompt", "is_chat")} | {"group_id": name}
    return [
        shared | {"rollout_id": f"{name}.{side}", "completion": pair[side], "label": label}
        for side, label in (("chosen", 1.0), ("rejected", 0.0))
    ]
