"""Keeping a run folder in step with the bucket that holds the run.

`RunFolder` reads and writes a local copy, and tells its mirror about each change.
"""

import fcntl
import json
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

from pydantic import BaseModel

from ..errors import GrpoFlowError, UserError
from ..lock import hold_lock, is_locked
from ..manifest import MANIFEST, RECORD, Manifest
from ..mirror import Mirror
from ..record import RunRecord
from .client import Bucket
from .downloads import download_all, drop_stale, fetch_outline
from .layout import artifact_of, checkpoint_of, is_manifest, is_mirrored, local_names
from .lease import LEASE, Claim, Lease, LeaseLostError, read_claim
from .locations import BucketPath
from .uploads import Uploads

STATE, UNSENT = ".mirror.json", ".unsent-verdicts"
_PASSING = (
    "unfinished/",
    "tensorboard/",
    "waiting.json",
)  # A writer deletes these when it is done with them.
_writers: dict[Path, Uploads] = {}  # The runs whose leases this process holds.
log = logging.getLogger("grpo_flow")


class CacheState(BaseModel):
    """What a cached copy knows about its bucket."""

    etags: dict[str, str] = {}
    writer: str | None = None  # The lease token of a writer whose changes may not all have been uploaded.
    heir: str | None = None  # The token of a writer that is taking the lease over from it, on this machine.


def _verdict_lines(root: Path) -> list[bytes]:
    files = sorted(root.glob("verdicts*.jsonl"), key=lambda path: path.stem)
    return [line for path in files for line in path.read_bytes().splitlines(True) if line.endswith(b"\n")]


class BucketMirror(Mirror):
    """The mirror of a run in a bucket. `root` is its copy in the cache."""

    journal_bytes = 2**20

    def __init__(self, place: BucketPath) -> None:
        self.place, self.root = place, place.cached("runs")
        self._bucket = Bucket(place)
        self._is_fresh = False

    @contextmanager
    def _alone(self) -> Iterator[None]:
        """Keep other processes from updating the local copy during the block."""
        self.root.mkdir(parents=True, exist_ok=True)
        with (self.root / ".updating").open("a") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield

    def _state(self) -> CacheState:
        with suppress(OSError, ValueError):
            return CacheState.model_validate_json((self.root / STATE).read_bytes())
        return CacheState()

    def _save(self, state: CacheState) -> None:
        (self.root / f"{STATE}.new").write_text(state.model_dump_json(), encoding="utf-8")
        (self.root / f"{STATE}.new").replace(self.root / STATE)

    def _update(self, last_writer: Claim) -> CacheState:
        """Make the local copy equal to the bucket, unless it holds later work of the run's last writer."""
        state = self._state()
        listed = {name: etag for name, etag in self._bucket.listing().items() if is_mirrored(name)}
        is_ahead = last_writer.token in (state.writer, state.heir)
        if not is_ahead:
            if state.writer and (self.root / RECORD).is_file():  # Its verdicts were paid for, and stay valid.
                created_at = RunRecord.read(self.root / RECORD).created_at.timestamp()
                with (self.root / f"{UNSENT}-{created_at}").open("ab") as file:
                    file.writelines(_verdict_lines(self.root))
            drop_stale(self.root, listed, state.etags)
        state = (state if is_ahead else CacheState()).model_copy(update={"etags": listed})
        self._save(state)
        fetch_outline(self._bucket, self.root, listed)
        self._is_fresh = True
        return state

    def refresh(self) -> None:
        """Update the local copy, once. One that is being written to is already the newest."""
        is_due = not self._is_fresh and self.root not in _writers
        if is_due and ((self.root / RECORD).is_file() or self._bucket.etag(RECORD)):  # It may be no run.
            with self._alone():
                if not is_locked(self.root):
                    self._update(read_claim(self._bucket)[0])
        self._is_fresh = True

    def _own_tokens(self) -> list[str | None]:
        """Return the token of this copy's last writer, if it has ended without giving the lease back."""
        return [] if is_locked(self.root) else [self._state().writer]

    def _inherit(self, token: str, last_writer: Claim) -> None:
        """Note, before the lease changes, that its next holder goes on from the work in this copy."""
        with self._alone():
            if last_writer.token in ((state := self._state()).writer, state.heir):
                self._save(state.model_copy(update={"writer": last_writer.token, "heir": token}))

    def has_writer(self) -> bool:
        """Say whether a writer on any machine holds the run's lease."""
        if self.root in _writers or is_locked(self.root):
            return True
        claim, _ = read_claim(self._bucket)
        return claim.is_live and claim.token not in self._own_tokens()

    def _send_the_rest(self, uploads: Uploads, *, after_kill: bool = False) -> None:
        """Upload what the bucket lacks, and delete what a killed writer's uploads left unfinished."""
        names = local_names(self.root)
        if has_record := after_kill and RECORD in names:  # The run has not ended until it is all there.
            unended = RunRecord.read(self.root / RECORD).model_copy(update={"outcome": None})
            uploads.send_content(self.root / RECORD, unended.to_bytes())
        for name in names:
            artifact, is_new = artifact_of(name), name not in uploads.etags
            is_changed = name.startswith("tensorboard/") or (after_kill and not artifact and name != RECORD)
            if (is_new or is_changed) and (not artifact or f"{artifact}/{MANIFEST}" in uploads.etags):
                uploads.send(self.root / name)
        lacking = [self.root / name for name in names if is_manifest(name) and name not in uploads.etags]
        for path in sorted(lacking, key=lambda path: Manifest.read(path).finished_at):
            uploads.send(path.parent)
        if has_record:
            uploads.send_content(self.root / RECORD, (self.root / RECORD).read_bytes())
        present = set(names)
        for name in [name for name in uploads.etags.copy() if name not in present]:
            # Other files without a manifest stay, as a stalled writer's manifest may yet commit them.
            checkpoint, manifest = checkpoint_of(name), f"{artifact_of(name)}/{MANIFEST}"
            is_orphan = (
                checkpoint and checkpoint.step and not (manifest in uploads.etags or manifest in present)
            )
            if name.startswith(_PASSING) or is_orphan:
                uploads.delete(self.root / name)

    def unsent_verdicts(self) -> Iterator[dict[str, object]]:
        """Yield the verdicts that an earlier writer on this machine bought, and that the bucket never got."""
        if (self.root / RECORD).is_file():
            path = self.root / f"{UNSENT}-{RunRecord.read(self.root / RECORD).created_at.timestamp()}"
            if path.is_file():
                stored = set(_verdict_lines(self.root))
                lines = dict.fromkeys(path.read_bytes().splitlines(True))
                yield from (json.loads(line) for line in lines if line not in stored)

    def _finish(self, uploads: Uploads) -> None:
        uploads.wait()
        self._send_the_rest(uploads)
        uploads.wait()
        self._save(CacheState(etags=uploads.etags))
        uploads.lease.release()

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Hold the lease and the local copy's lock, and at the end wait until everything is uploaded."""
        if self.root in _writers or is_locked(self.root):
            with hold_lock(self.root, self.place):  # It refuses anyone but the thread that has it.
                if self.root in _writers:
                    yield
                    return
        if not self._bucket.etag(RECORD) and set(self._bucket.listing()) - {LEASE, ""}:
            raise UserError(f"{self.place} holds other files. Choose a new or empty run folder.")
        lease = Lease(self._bucket)
        lease.acquire(self._own_tokens(), partial(self._inherit, lease.token))
        with ExitStack() as stack:
            stack.callback(lease.stop)
            with self._alone():
                stack.enter_context(hold_lock(self.root, self.place))
                state = self._update(Claim(token=lease.token))
                self._save(CacheState(etags=state.etags, writer=lease.token))
            _writers[self.root] = uploads = Uploads(self._bucket, lease, self.root, state.etags)
            stack.callback(_writers.pop, self.root)
            stack.callback(uploads.close)
            if state.writer:
                self._send_the_rest(uploads, after_kill=True)
            try:
                yield
            except BaseException as cause:
                if not isinstance(cause, Exception):
                    log.info("Uploading what is left. Interrupt again to leave it in the cache.")
                try:
                    self._finish(uploads)
                except GrpoFlowError as error:  # It must not hide the reason for stopping.
                    if not isinstance(cause, LeaseLostError):
                        log.warning("%s", error)
                raise
            self._finish(uploads)

    def require_writer(self) -> None:
        """Raise `LeaseLostError` if another writer has taken the run over."""
        _writers[self.root].lease.require()

    def written(self, path: Path) -> None:
        """Upload a new or changed file, or a new artifact."""
        if path.is_file() and artifact_of(path.relative_to(self.root).as_posix()) is None:
            _writers[self.root].send_content(path, path.read_bytes())
        else:
            _writers[self.root].send(path)

    def appended(self, path: Path, delay: float = 0) -> None:
        """Upload a journal that has grown, within `delay` seconds."""
        _writers[self.root].send_journal(path, delay)

    def deleted(self, path: Path) -> None:
        """Delete a file or an artifact from the bucket."""
        is_journal = path.suffix == ".jsonl"
        _writers[self.root].delete(path, is_file=is_journal)

    def outdated(self, checkpoint: Path) -> None:
        """Delete a checkpoint from the bucket, once that has a newer one."""
        _writers[self.root].delete_once_replaced(checkpoint)

    def wait(self) -> None:
        """Wait until the bucket has every change so far."""
        _writers[self.root].wait()

    def _etags(self) -> dict[str, str]:
        return _writers[self.root].etags if self.root in _writers else self._state().etags

    def holds(self, paths: list[Path]) -> list[Path]:
        """Return those of these files that the run has, in the cache or in the bucket."""
        etags = self._etags()
        return [path for path in paths if path.exists() or path.relative_to(self.root).as_posix() in etags]

    def fetch_everything(self) -> None:
        """Download every committed file that the local copy lacks."""
        names = [name for name in self._etags().copy() if not (self.root / name).exists()]
        download_all(
            self._bucket, self.root, (n for n in names if (self.root / (artifact_of(n) or n)).is_dir())
        )
