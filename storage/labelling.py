"""What passes between a run and people: the questions that it waits on, and the labels that they import."""

import shlex
from collections.abc import Iterator
from datetime import datetime

from pydantic import BaseModel, Field

from .address import Address
from .errors import DamagedRunError
from .manifest import Document, has_its_checksum, now
from .run_folder import RunFolder

WAITING = "waiting.json"
IMPORTS = "imports"
OF_ITS_GROUP = "an earlier label of the same group"  # The `place` of a label that the file did not have.


class Question(BaseModel):
    """A rollout that a person is asked to label."""

    key: str  # The `question` of its verdict.
    rollout_id: str
    prompt_id: str
    prompt: str
    is_chat: bool
    completion: str


class Waiting(Document):
    """A run's `waiting.json`: the stage that cannot go on without labels, and its open questions."""

    address: str
    questions: list[Question]
    is_answered: bool = False  # Labels have been imported, so the run can go on.
    flow_run: str | None = None  # The id of the Prefect flow run that is suspended for it.

    @classmethod
    def of(cls, folder: RunFolder) -> "Waiting | None":
        """Return what the run waits for, or None if it is not waiting."""
        waiting = cls.read(folder.path / WAITING) if (folder.path / WAITING).is_file() else None
        return None if waiting is None or folder.locate(Address.parse(waiting.address)) else waiting

    def describe(self, folder: RunFolder) -> str:
        """Return a sentence that says what the user should do next."""
        run = shlex.quote(str(folder))
        if self.is_answered and folder.record().is_evaluation:
            return "The labels have arrived. Run the same `grpo-flow evaluate` command again."
        if self.is_answered:
            return f"The labels for {self.address} have arrived. To go on, use `grpo-flow advance {run}`."
        return (
            f"{self.address} waits for {len(self.questions)} labels. Write a sheet with `grpo-flow labels "
            f"export {run} sheet.xlsx`, fill it in, and give it to `grpo-flow labels import`."
        )


class ImportedLabel(BaseModel):
    """A label that came from a file. A preference pair is two of them in one group, labelled 1 and 0."""

    rollout_id: str
    group_id: str
    prompt_id: str
    prompt: str
    is_chat: bool
    completion: str
    label: float
    place: str  # Its line or row in the file.


class Import(Document):
    """A file of labels that joins the run at the start of a round. It is stored in `imports/`."""

    created_at: datetime = Field(default_factory=now)
    round: int
    source: str  # The file's path.
    sha256: str
    labels: list[ImportedLabel]


def stored_imports(folder: RunFolder) -> Iterator[Import]:
    """Yield a run's imports, oldest first. A fork has those that its parent had when it was made."""
    if folder.inheritance:
        forked_at = folder.record().created_at
        yield from (each for each in stored_imports(folder.inheritance.parent) if each.created_at < forked_at)
    for path in sorted(folder.path.glob(f"{IMPORTS}/[0-9]*.json")):
        found = Import.read(path)
        if not has_its_checksum(path):
            raise DamagedRunError(
                f"{path} has changed since it was written. Restore it from a copy of the run."
            )
        yield found


def add_import(folder: RunFolder, new: Import) -> None:
    """Store an import. The caller must hold the run's lock."""
    number = 1 + max((int(path.stem) for path in folder.path.glob(f"{IMPORTS}/[0-9]*.json")), default=0)
    folder.write_document(f"{IMPORTS}/{number:04d}.json", new)
