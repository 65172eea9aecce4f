"""Reading preference pairs (a chosen and a rejected reply) in TRL's layouts."""

import json
import os
from typing import Any

from ...storage import UserError
from ..config import Source
from ..core.prompts import Prompt, prompt_id
from .columns import PROMPT_NAMES, Row, RowError, as_prompt, lookup, reply_text
from .first_rows import first_rows


def _pair(prompt: Any, chosen: Prompt, rejected: Prompt) -> tuple[Prompt, str | None, str | None]:
    if isinstance(chosen, list) and len(chosen) > 1:  # Each side is a whole conversation.
        return chosen[:-1], reply_text(chosen), reply_text(rejected)
    if prompt is None and isinstance(chosen, str) and isinstance(rejected, str):  # Both include the prompt.
        stem = os.path.commonprefix([chosen, rejected])  # noqa: RUF071 (these are texts, not paths)
        shared = max(stem.rfind(" "), stem.rfind("\n"), 0)  # Do not split in the middle of a word.
        return stem[:shared], chosen[shared:], rejected[shared:]
    return as_prompt(prompt), reply_text(chosen), reply_text(rejected)


def read_pairs(source: Source) -> list[Row]:
    """Read a source as rows of the `pairs` table.

    If there is no prompt column, the prompt is the beginning that the two replies share.
    """
    columns, rows = first_rows(source, "train", "chosen", "rejected")
    names = [columns.pick(PROMPT_NAMES[:1]), columns.pick([["chosen"]]), columns.pick([["rejected"]])]
    if None in names[1:]:
        raise UserError(f"{columns}. reward_model.pairs needs `chosen` and `rejected`.")
    pairs = []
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
        is_chat = not isinstance(prompt, str)
        text = json.dumps(prompt) if is_chat else prompt
        stored = {"prompt_id": prompt_id(prompt), "prompt": text, "is_chat": is_chat}
        pairs.append(stored | {"chosen": chosen or "", "rejected": rejected or ""})
    return pairs
