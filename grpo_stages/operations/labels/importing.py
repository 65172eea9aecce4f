"""Taking a file of labels or preference pairs into a run.

Labels that the run waits for become its judge's verdicts. All others join it at the start of its next round.
"""

from collections.abc import Iterator
from pathlib import Path

from pydantic import BaseModel

from ....storage import PINNED_PROMPTS, Address, Event, Row, RunFolder, UserError
from ....storage.chosen_labels import chosen_labels
from ....storage.files import hash_value
from ....storage.labelling import (
    OF_ITS_GROUP,
    WAITING,
    Import,
    ImportedLabel,
    Waiting,
    add_import,
    stored_imports,
)
from ....storage.verdicts import Verdict, VerdictStore, stored_verdicts
from ...config import Config, Source, stored_config
from ...config.paths import file_path
from ...core.log import log
from ...data.columns import Columns, RowError, lookup
from ...data.first_rows import first_rows
from ...data.label_sheets import read_label
from ...data.local_files import contents_digest
from ...data.preference_pairs import as_labels, pairs_in
from ...data.readers.rows import Rows
from ..phases import next_open_round
from .rollout_ids import StoredRollouts, sheet_id

BY_PEOPLE = "It was imported from a sheet."  # The reason that is stored with a person's verdict.
Labels = dict[str, tuple[str, float]]  # A sheet's id -> the row's place, and its label.


class Imported(BaseModel):
    """What `grpo-flow labels import` did with a file."""

    answered: int = 0  # The questions that the run was waiting on.
    unanswered: int = 0  # Those that it goes on without, or with `wait` still waits on.
    labels: int = 0  # Other labels, which join the run at the start of `round`.
    pairs: int = 0
    round: int | None = None
    known: int = 0  # What the run already had.
    goes_on: bool = False  # The run was waiting, and now has what it needs.
    resumed: bool = False  # Its suspended Prefect flow run was resumed.


def _read_labels(columns: Columns, rows: Rows, config: Config) -> Labels:
    id_column, label_column = (columns.pick([[name]]) for name in ("id", "label"))
    if id_column is None or label_column is None:
        raise UserError(
            f"{columns}. Give it `id` and `label`, as `labels export` does, or `chosen` and `rejected`."
        )
    labels: Labels = {}
    for place, row in rows:
        try:
            if (label := read_label(lookup(row, label_column))) is None:
                continue
            if not 0 <= label <= 1 and config.reward_model and config.reward_model.loss == "pointwise":
                raise RowError(f"has the label {label:g}, and the pointwise loss learns grades from 0 to 1")
            earlier = labels.setdefault(str(lookup(row, id_column) or "").strip(), (place, label))
            if earlier[1] != label:
                raise RowError(f"has the same id as {earlier[0]}, and another label. Keep one of them")
        except RowError as error:
            raise UserError(f"{columns.where}, {place} {error}. Nothing was imported.") from error
    if not labels:
        raise UserError(f"No row of {columns.where} has a label. Fill in its `label` column, and save it.")
    for place, label in [each for each in labels.values() if not 0 <= each[1] <= 1][:1]:
        log.warning(
            "Some labels lie outside 0 to 1, such as the %g in %s. Accuracy counts every label from 0.5 up "
            "as correct.",
            *(label, place),
        )
    return labels


def _of_stored_rollouts(folder: RunFolder, labels: Labels, where: str) -> Iterator[ImportedLabel]:
    """Yield the labels that the run does not have yet, with the texts of their rollouts."""
    stored = StoredRollouts(folder)
    known = {each.rollout_id: each.number for each in stored_verdicts(folder) if each.reason == BY_PEOPLE}
    known |= {label.rollout_id: label.label for each in stored_imports(folder) for label in each.labels}
    for name, (place, label) in labels.items():
        if (rollout := stored.find(name)) is None:
            raise UserError(
                f"{where}, {place} has the id {name!r}, and {folder} has no such rollout. "
                "Import a sheet into the run that it came from, with its ids unchanged. Nothing was imported."
            )
        if known.get(rollout["rollout_id"]) == label:
            continue
        if "prompt" in rollout:
            yield ImportedLabel(**rollout, label=label, place=place)
        else:
            log.warning("%s, %s is left out: it belongs to an evaluation that has ended.", where, place)


def _judged(folder: RunFolder, address: Address) -> dict[str, float | None]:
    """Return the labels that the verifier gave a stage's rollouts, by rollout id."""
    if address.stage == "sample":
        scores = folder.find(Address(address.round, address.step, "score"))
        rows = [*(scores.rows("scores") if scores else ()), *chosen_labels(folder, address).values()]
    else:
        artifact = folder.require(address)
        names = [name for name in ("rollouts", "heldout", "labels") if name in artifact.table_names]
        rows = [row for name in names for row in artifact.rows(name)]
    return {row["rollout_id"]: row.get("label") for row in rows}


def _rest_of_groups(folder: RunFolder, config: Config, new: list[ImportedLabel]) -> Iterator[ImportedLabel]:
    """Yield the other labels of these rollouts' groups, without which the new ones might form no pair.

    A judge's labels are used only if they are on the same scale, from 0 to 1.
    """
    stored, groups = StoredRollouts(folder), {label.group_id for label in new}
    imported = [label for each in stored_imports(folder) for label in each.labels]
    by_text = {(label.prompt_id, label.completion): label.label for label in (*imported, *new)}
    own = {label.rollout_id for label in new}
    for address in sorted({name.partition(":")[0] for name in own}):
        judged = _judged(folder, Address.parse(address))
        if (config.judge and config.judge.ranks) or any(
            not 0 <= (each or 0) <= 1 for each in judged.values()
        ):
            judged = {}
        for name, row in stored.at(address).items():
            label = by_text.get((row["prompt_id"], row["completion"]), judged.get(name))
            if row["group_id"] in groups and name not in own and label is not None:
                yield ImportedLabel(**row, label=label, place=OF_ITS_GROUP)


def _of_pairs(folder: RunFolder, pairs: list[tuple[str, Row]]) -> Iterator[ImportedLabel]:
    """Yield two labels for each pair that the run does not have yet."""

    def name(pair: Row) -> str:
        return f"pair-{hash_value([pair['prompt_id'], pair['chosen'], pair['rejected']])[:16]}"

    prompts = folder.require(PINNED_PROMPTS)
    known = set(map(name, prompts.stream("pairs"))) if "pairs" in prompts.table_names else set()
    known |= {label.group_id for each in stored_imports(folder) for label in each.labels}
    for place, pair in pairs:
        if name(pair) not in known:
            known.add(name(pair))
            yield from (ImportedLabel(**label, place=place) for label in as_labels(pair, name(pair)))


def _answer(folder: RunFolder, waiting: Waiting, answers: dict[str, float], wait: bool) -> int:
    """Store people's answers as verdicts, and return how many questions still have none."""
    store, verdicts, unanswered = VerdictStore(folder), [], 0
    for question in waiting.questions:
        earlier, label = store.find(question.key), answers.get(question.key)
        verdict = Verdict(question.key, waiting.address, question.rollout_id, label, reason=BY_PEOPLE)
        if label is not None and (earlier is None or earlier.number != label):
            verdicts.append(verdict._replace(is_counted=earlier is None or earlier.number is None))
        elif earlier is None or earlier.number is None:
            unanswered += 1
            verdicts += [] if wait else [verdict._replace(is_counted=False)]
    store.add(verdicts)
    folder.write_document(
        WAITING, waiting.model_copy(update={"is_answered": waiting.is_answered or not (wait and unanswered)})
    )
    return unanswered


def _join(folder: RunFolder, config: Config, path: str, labels: list[ImportedLabel]) -> int:
    """Store labels for the next round that has not begun, and return that round."""
    if config.reward_model is None or config.has_process_model:
        raise UserError(
            f"{folder} has no reward model of whole rollouts, so nothing could learn from these labels. "
            "Start a run with a `reward_model` section and outcome supervision. Nothing was imported."
        )
    round = next_open_round(folder)
    add_import(folder, Import(round=round, source=path, sha256=contents_digest(path), labels=labels))
    return round


def import_labels(run: str | Path, file: str | Path, *, wait: bool = False) -> Imported:
    """Take in a sheet from `export_labels` with its labels filled in, or a file of preference pairs.

    A waiting run goes on without the labels that are still missing, unless `wait` says that more will come.
    If the file has a mistake, nothing is imported.
    """
    folder, path = RunFolder(run), file_path(str(file), Path.cwd())
    config, result = stored_config(folder), Imported()
    columns, rows = first_rows(Source(path=path), "train", "prompt", "id", "label", "chosen", "rejected")
    with folder.locked():
        folder.require(PINNED_PROMPTS)
        waiting, answers = Waiting.of(folder), {}
        if columns.pick([["chosen"]]):
            pairs = list(pairs_in(columns, rows))
            joining = list(_of_pairs(folder, pairs))
            result.pairs, result.known = len(joining) // 2, len(pairs) - len(joining) // 2
        else:
            labels = _read_labels(columns, rows, config)
            for question in waiting.questions if waiting else ():
                for name in {sheet_id(question.model_dump()), question.rollout_id} & labels.keys():
                    answers[question.key] = labels.pop(name)[1]
            joining = list(_of_stored_rollouts(folder, labels, columns.where))
            result.labels, result.known = len(joining), len(labels) - len(joining)
            if config.reward_model and config.reward_model.loss == "pairwise":
                joining = [*_rest_of_groups(folder, config, joining), *joining]
        if joining:
            result.round = _join(folder, config, path, joining)
        if waiting and answers:
            result.answered, result.unanswered = len(answers), _answer(folder, waiting, answers, wait)
            result.goes_on = not (wait and result.unanswered)
        details = {"source": path, "sha256": contents_digest(path), **result.model_dump()}
        folder.amend_record(Event(kind="labels_imported", details=details))
    return result
