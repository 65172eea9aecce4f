"""The verdicts that a run has bought from its judges, in `verdicts.jsonl`. None is ever deleted."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from .address import Address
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


def _after_outage(verdicts: list[Verdict], outage: Verdict) -> list[Verdict]:
    """Stop counting the answers of None that an outage gave, as they were failures."""
    start = Address.parse(outage.address).order
    return [
        each._replace(is_counted=False)
        if each.number is None and Address.parse(each.address).order >= start
        else each
        for each in verdicts
    ]


def stored_verdicts(folder: RunFolder, *, whole_parents: bool = False) -> Iterator[Verdict]:
    """Yield the run's verdicts, oldest first.

    A fork has those of the stages that it shares, or with `whole_parents` all that its ancestors bought.
    """
    if folder.inheritance:
        for verdict in stored_verdicts(folder.inheritance.parent, whole_parents=whole_parents):
            if whole_parents or folder.inherits(Address.parse(verdict.address)):
                yield verdict
    own: list[Verdict] = []
    for entry in Journal(folder.path / VERDICTS):
        verdict = Verdict(*map(entry.get, Verdict._fields))  # type: ignore[arg-type]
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
        self._journal = Journal(folder.path / VERDICTS)

    @cached_property
    def _newest(self) -> dict[str, Verdict]:
        verdicts = stored_verdicts(self._folder, whole_parents=True)
        return {each.question: each._replace(reason=None) for each in verdicts}

    @cached_property
    def calls(self) -> int:
        """How many rollouts the run's judges have answered about."""
        return count_calls(stored_verdicts(self._folder))

    def find(self, question: str) -> Verdict | None:
        """Return the newest answer to a question, or None if it has none."""
        return self._newest.get(question)

    def add(self, verdicts: Sequence[Verdict]) -> None:
        """Store verdicts, and wait until they are on the disk."""
        calls = self.calls + count_calls(verdicts)
        self._journal.append(each._asdict() for each in verdicts)
        self._newest.update((each.question, each._replace(reason=None)) for each in verdicts)
        self.calls = calls

    def note_outage(self, start: Address) -> None:
        """Record that the stages from this address on are done again, because the judge was down."""
        if self.calls:
            self._journal.append([Verdict(OUTAGE, str(start), "", None, is_counted=False)._asdict()])
            self.calls = count_calls(stored_verdicts(self._folder))
