"""What a run folder tells the place that keeps a copy of it. `buckets/mirror.py` has the one for a bucket."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .errors import UserError, explain_full_disk
from .lock import LOCK, hold_lock, is_locked
from .manifest import RECORD, STAGING


class Mirror:
    """The mirror of a run that lives on a disk, in the folder `root`. It needs to copy nothing."""

    journal_bytes: int | None = None  # At this size, the journal of verdicts goes on in a new file.

    def __init__(self, root: Path) -> None:
        self.root = root

    def refresh(self) -> None:
        """Bring the folder up to date before it is read."""

    def has_writer(self) -> bool:
        """Say whether a writer holds the run at this moment."""
        return is_locked(self.root)

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Be the run's only writer during the block, creating the folder if need be."""
        try:
            with explain_full_disk(self.root):
                self.root.mkdir(parents=True, exist_ok=True)
                names = {entry.name for entry in self.root.iterdir()}
                if names - {LOCK, STAGING, "lost+found"} and RECORD not in names:
                    raise UserError(f"{self.root} holds other files. Choose a new or empty run folder.")
                (self.root / LOCK).touch()
        except OSError as error:
            raise UserError(
                f"Cannot write a run to {self.root}: {error.strerror}. Choose another run folder."
            ) from error
        with hold_lock(self.root):
            yield

    def require_writer(self) -> None:
        """Raise an error if this writer no longer holds the run."""

    def written(self, path: Path) -> None:
        """Note a new or changed file, or a new artifact."""

    def appended(self, path: Path, delay: float = 0) -> None:
        """Note that a journal has grown. Its copy may be `delay` seconds late."""

    def deleted(self, path: Path) -> None:
        """Note that a file or an artifact is gone."""

    def outdated(self, checkpoint: Path) -> None:
        """Note that a checkpoint is gone. Its copy may go once the copy of a newer one is whole."""

    def wait(self) -> None:
        """Wait until the copy has every change so far."""

    def holds(self, paths: list[Path]) -> list[Path]:
        """Return those of these files that the run has, whether or not they have been fetched."""
        return [path for path in paths if path.exists()]

    def fetch_everything(self) -> None:
        """Make sure that every file of the run is on this disk."""

    def unsent_verdicts(self) -> Iterator[dict[str, object]]:
        """Yield the verdicts that were bought on this machine, and never reached the run."""
        yield from ()
