"""Writing a sheet of rollouts for people to label."""

import random
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from ....storage import Row, RunFolder, UserError
from ....storage.buckets.locations import BucketPath
from ....storage.buckets.transfers import is_taken, written_to
from ....storage.labelling import OF_ITS_GROUP, Waiting, stored_imports
from ....storage.verdicts import VerdictStore
from ...algorithms.label_choice import candidates
from ...config import Labels, stored_config
from ...core.prompts import stored_prompt
from ...data.label_sheets import write_sheet
from .rollout_ids import StoredRollouts, sheet_id

DEFAULT_COUNT = 100


def _unlabelled(folder: RunFolder) -> Iterator[Row]:
    """Yield rollouts that nobody has labelled, a few from each group, from the newest round back."""
    config, stored = stored_config(folder), StoredRollouts(folder)
    imported = (label for each in stored_imports(folder) for label in each.labels)
    seen = {(label.prompt_id, label.completion) for label in imported if label.place != OF_ITS_GROUP}
    for artifact in folder.artifacts("label"):
        seen |= {(row["prompt_id"], row["completion"]) for row in artifact.rows("labels") if row["question"]}
    steps, generator = folder.addresses("sample"), random.Random(config.seed)
    for round in sorted({address.round for address in steps}, reverse=True):
        rows: list[Row] = []
        groups: dict[str, list[int]] = {}
        for address in (each for each in steps if each.round == round):
            for row in stored.at(str(address)).values():
                if (text := (row["prompt_id"], row["completion"])) not in seen:
                    seen.add(text)
                    groups.setdefault(row["group_id"], []).append(len(rows))
                    rows.append(row)
        for chosen in candidates([*groups.values()], (config.labels or Labels()).per_group, None, generator):
            yield from (rows[index] for index in sorted(chosen.indices))


def _shown(row: Row) -> str:
    prompt = stored_prompt(row)
    if isinstance(prompt, str):
        return prompt
    return "\n\n".join(f"{message['role']}: {message['content']}" for message in prompt)


def export_labels(run: str | Path, file: str | Path, count: int | None = None) -> int:
    """Write a sheet with the columns `id`, `prompt`, `output` and an empty `label`. Return its row count.

    It has the questions that the run waits on, or else `count` recent rollouts (by default 100).
    """
    folder = RunFolder(run)
    folder.record()
    if count is not None and count < 1:
        raise UserError(f"Cannot export {count} rollouts. Give a --count of 1 or more.")
    if waiting := Waiting.of(folder):
        verdicts = VerdictStore(folder)
        found = ((question, verdicts.find(question.key)) for question in waiting.questions)
        rows = [each.model_dump() for each, verdict in found if not verdict or verdict.number is None][:count]
        if not rows:
            raise UserError(waiting.describe(folder))
    elif not (rows := list(islice(_unlabelled(folder), count or DEFAULT_COUNT))):
        raise UserError(f"{folder} has no rollout that is left to label. Train it for a round first.")
    sheet = [
        {"id": sheet_id(row), "prompt": _shown(row), "output": row["completion"], "label": None}
        for row in rows
    ]
    if BucketPath.parse(file) and is_taken(file):
        raise UserError(f"The bucket already has {file}. Give another name.")
    with written_to(file) as path:
        write_sheet(path, sheet)
    return len(sheet)
