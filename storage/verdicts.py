"""The verdicts that a run has bought from its judges, in `verdicts.jsonl`. None is ever deleted."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from .address import Address
from .artifact import Row
from .journal import Journal
from .run_folder import RunFolder

VERDICTS = "verdicts.jsonl"
OUTAGE = "outage"  # The `question` of a line which says that the stages from its address on are done again.


class Verdict(NamedTuple):
    """One answer of a judge about one rollout."""

    question: str  # A hash of the judge and of what it was shown.
    address: str  # The stage that asked.
    rollout_id: str
    number: float | None
    error: str | None = None
    reason: str | None = None  # What a language model wrote before its score.
    input_tokens: int = 0  # A call about several rollouts puts its tokens on the first.
    output_tokens: int = 0
    is_counted: bool = True  # False for an unusable reply, a row left blank, and a person's correction.


def _from_entry(entry: Row) -> Verdict:
    return Verdict._make(map(entry.get, Verdict._fields))


def _after_outage(verdicts: list[Verdict], outage: Verdict) -> list[Verdict]:
    """Stop counting the answers of None that an outage gave, as they were failures."""
    start = Address.parse(outage.address).order
    return [
        each._replace(is_counted=False)
        if each.number is None and Address.parse(each.address).order >= start
        else each
        for each in verdicts
    ]


def verdict_files(folder: RunFolder) -> list[Path]:
    """Return the journal's files in order. A bucket cannot append to an object, so there it has several."""
    return [folder.path / VERDICTS, *sorted(folder.path.glob("verdicts-[0-9]*.jsonl"))]


def stored_verdicts(folder: RunFolder, *, whole_parents: bool = False) -> Iterator[Verdict]:
    """Yield the run's verdicts, oldest first.

    A fork has those of the stages that it shares, or with `whole_parents` all that its ancestors bought.
    """
    if folder.inheritance:
        for verdict in stored_verdicts(folder.inheritance.parent, whole_parents=whole_parents):
            if whole_parents or folder.inherits(Address.parse(verdict.address)):
                yield verdict
    own: list[Verdict] = []
    for entry in (entry for path in verdict_files(folder) for entry in Journal(path)):
        verdict = _from_entry(entry)
        own = _after_outage(own, verdict) if verdict.question == OUTAGE else own
        own.append(verdict)
    yield from own


def count_calls(verdicts: Iterable[Verdict]) -> int:
    """Return how many rollouts a judge has answered about."""
    return sum(each.is_counted for each in verdicts)


class VerdictStore:
    """Looks verdicts up, in the run and its ancestors, and adds new ones. The caller must hold the lock."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._journal = Journal(verdict_files(folder)[-1])
        self._lock = threading.RLock()  # Stages that run at the same time share the store.

    def _append(self, verdicts: Iterable[Verdict]) -> None:
        path, limit = self._journal.path, self._folder.mirror.journal_bytes
        if limit and path.exists() and path.stat().st_size > limit:
            number = len(verdict_files(self._folder)) + 1
            self._journal = Journal(path.with_name(f"verdicts-{number:06d}.jsonl"))
        self._journal.append(each._asdict() for each in verdicts)
        self._folder.mirror.appended(self._journal.path)
        self._folder.mirror.require_writer()  # A writer that has lost the run must buy no more.

    def recover_unsent(self) -> None:
        """Add the verdicts that an earlier writer on this machine bought, and that its bucket never got."""
        unsent = [_from_entry(entry) for entry in self._folder.mirror.unsent_verdicts()]
        if verdicts := [each for each in unsent if each.question != OUTAGE]:
            self._append(verdicts)

    @cached_property
    def _newest(self) -> dict[str, Verdict]:
        verdicts = stored_verdicts(self._folder, whole_parents=True)
        return {each.question: each._replace(reason=None) for each in verdicts}

    @cached_property
    def _calls(self) -> int:
        return count_calls(stored_verdicts(self._folder))

    @property
    def calls(self) -> int:
        """How many rollouts the run's judges have answered about."""
        with self._lock:
            return self._calls

    def find(self, question: str) -> Verdict | None:
        """Return the newest answer to a question, or None if it has none."""
        with self._lock:
            return self._newest.get(question)

    def add(self, verdicts: Sequence[Verdict]) -> None:
        """Store verdicts, and wait until they are on the disk."""
        with self._lock:
            calls = self._calls + count_calls(verdicts)
            self._append(verdicts)
            self._newest.update((each.question, each._replace(reason=None)) for each in verdicts)
            self._calls = calls

    def note_outage(self, start: Address) -> None:
        """Record that the stages from this address on are done again, because the judge was down."""
        if self.calls:
            self._append([Verdict(OUTAGE, str(start), "", None, is_counted=False)])
            self._calls = count_calls(stored_verdicts(self._folder))
