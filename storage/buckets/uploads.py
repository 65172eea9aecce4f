"""Copying a writer's changes to the bucket while it goes on training.

One thread makes the changes in the order in which they were made on disk, so the bucket always holds a state
that the run was once in. Another sends the journals, so that no verdict waits behind a checkpoint.
"""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ..address import Address
from ..errors import GrpoFlowError
from .client import OUTAGE_SECONDS, PARALLEL_REQUESTS, PART_BYTES, Bucket, ConflictError, Version
from .layout import artifact_of, checkpoint_of, is_manifest, local_names
from .lease import Lease, LeaseLostError

log = logging.getLogger("grpo_flow")


class Failure(NamedTuple):
    """A series of failed attempts: when it began, how long it has lasted, and its last error."""

    since: float
    seconds: float
    problem: str


class Uploads:
    """The changes that the bucket has yet to get. Paths are those of the cached run, below `root`."""

    def __init__(self, bucket: Bucket, lease: Lease, root: Path, listed: dict[str, str]) -> None:
        self._bucket, self.lease, self._root = bucket, lease, root
        self.etags = dict(listed)  # What the bucket holds.
        self._changes: deque[Callable[[], None]] = deque()
        self._journals: dict[str, float] = {}  # Those that have grown, and when each is due.
        self._news, self._sending_journals = threading.Condition(), threading.Lock()
        self._failures: dict[str, Failure] = {}  # By thread.
        self._outdated: set[str] = set()  # Checkpoints that go once a newer one has arrived.
        self._is_closed = False
        self._pool = ThreadPoolExecutor(PARALLEL_REQUESTS)
        for work in (self._make_changes, self._keep_journals):
            threading.Thread(target=work, daemon=True).start()

    def _name(self, path: Path) -> str:
        return path.relative_to(self._root).as_posix()

    def _put(self, name: str, content: bytes) -> None:
        """Write an object only if it is as we last saw it, so that a stalled writer overwrites nothing."""
        mode: str | Version = "create"
        if name in self.etags:  # Google's listing lacks the version that its conditional writes need.
            mode = "overwrite" if self._bucket.place.scheme == "gs" else {"e_tag": f'"{self.etags[name]}"'}
        try:
            version = self._bucket.write(name, content, mode)
        except ConflictError:
            self.lease.renew()
            version = self._bucket.write(name, content)
        self.etags[name] = (version["e_tag"] or "").strip('"')

    def _put_file(self, name: str) -> None:
        if (path := self._root / name).stat().st_size <= PART_BYTES:
            self._put(name, path.read_bytes())
        else:
            self.etags[name] = (self._bucket.upload(name, path, self.lease.confirm)["e_tag"] or "").strip('"')

    def _put_files(self, names: list[str], left: set[str]) -> None:
        """Upload files, with any manifest last. After an outage, only those that are `left` are sent."""

        def put(name: str) -> None:
            try:
                self._put_file(name)
            except FileNotFoundError:
                if (self._root / name).exists():
                    raise
                return  # It has been deleted since, as an old checkpoint is.
            left.remove(name)

        leftovers = []  # An earlier writer's attempt at this artifact may have had other files.
        for manifest in filter(is_manifest, names) if any(name in self.etags for name in left) else ():
            folder = f"{artifact_of(manifest)}/"
            leftovers = [name for name in [*self.etags] if name.startswith(folder) and name not in names]
        list(self._pool.map(put, [name for name in names if name in left and not is_manifest(name)]))
        for manifest in filter(is_manifest, names):
            if left == {manifest}:
                self._send_journals()
                for name in leftovers:
                    self._delete(name)
                self.lease.confirm()
                put(manifest)
                self._delete_outdated(manifest)

    def _delete_outdated(self, uploaded: str = "") -> None:
        """Delete the outdated checkpoints that have a newer one in the bucket."""
        self._outdated.discard(artifact_of(uploaded) or "")  # A new one has taken its place.
        names = (
            filter(is_manifest, [*self.etags])
            if self._outdated and (not uploaded or checkpoint_of(uploaded))
            else ()
        )
        if orders := [address.order for address in map(checkpoint_of, names) if address]:
            for name in [each for each in self._outdated if Address.parse(each).order < max(orders)]:
                self._delete(name)
                self._outdated.remove(name)

    def _delete(self, name: str) -> None:
        names = (
            [name] if name in self.etags else [each for each in [*self.etags] if each.startswith(f"{name}/")]
        )
        for each in sorted(names, key=is_manifest, reverse=True):
            self._bucket.delete(each)
            self.etags.pop(each, None)

    def _send_journals(self) -> None:
        with self._sending_journals:
            for name in [name for name, due in [*self._journals.items()] if due <= time.monotonic()]:
                self.lease.confirm()
                self._journals.pop(name, None)  # A line that is added from now on makes it due again.
                try:
                    with suppress(FileNotFoundError):
                        self._put(name, (self._root / name).read_bytes())
                except BaseException:
                    self._journals[name] = 0
                    raise

    def _try(self, work: Callable[[], None]) -> bool:
        """Do some work, and say whether it succeeded. A failure is reported once, and followed by a pause."""
        thread = threading.current_thread().name
        try:
            work()
        except LeaseLostError:
            self.close()
            return False
        except BaseException as error:  # obstore can panic, and `wait` must not be left with a dead thread.
            if not self._failures and not self._is_closed:
                log.warning("Uploads have stalled, and will be repeated. Training goes on. %s", error)
            since = self._failures[thread].since if thread in self._failures else time.monotonic()
            self._failures[thread] = Failure(since, time.monotonic() - since, str(error))
            time.sleep(1)
            return False
        if self._failures.pop(thread, None) and not self._failures:
            log.info("Uploads to %s work again.", self._bucket.place)
        return True

    def _make_next_change(self) -> None:
        self.lease.confirm()
        self._changes[0]()

    def _make_changes(self) -> None:
        while True:
            with self._news:
                self._news.wait_for(lambda: self._changes or self._is_closed)
            if self._is_closed:
                return
            if self._try(self._make_next_change):
                with self._news:
                    self._changes.popleft()
                    self._news.notify_all()

    def _keep_journals(self) -> None:
        while not self._is_closed:
            with self._news:
                if (wait := min([*self._journals.values(), time.monotonic() + 60]) - time.monotonic()) > 0:
                    self._failures.pop(threading.current_thread().name, None)  # What failed is gone or sent.
                    self._news.wait(wait)
                    continue
            self._try(self._send_journals)

    def _add(self, change: Callable[[], None]) -> None:
        with self._news:
            self._changes.append(change)
            self._news.notify_all()

    def send(self, path: Path) -> None:
        """Upload a file, or an artifact's folder."""
        names = local_names(self._root, path) if path.is_dir() else [self._name(path)]
        self._add(partial(self._put_files, names, set(names)))

    def send_content(self, path: Path, content: bytes) -> None:
        """Upload a document as it is now, although it may have changed when its turn comes."""
        self._add(partial(self._put, self._name(path), content))

    def send_journal(self, path: Path, delay: float = 0) -> None:
        """Upload a file that grows, ahead of the other changes, unless it is deleted within `delay`."""
        with self._news:
            self._journals.setdefault(self._name(path), time.monotonic() + delay)
            self._news.notify_all()

    def delete(self, path: Path, *, is_file: bool = False) -> None:
        """Delete a file, or an artifact's folder with its manifest first."""
        self._journals.pop(name := self._name(path), None)
        if not is_file or name in self.etags:
            self._add(partial(self._delete, name))

    def delete_once_replaced(self, checkpoint: Path) -> None:
        """Delete a checkpoint, but not while it is the bucket's newest. Slow uploads skip some."""

        def change() -> None:
            self._outdated.add(self._name(checkpoint))
            self._delete_outdated()

        self._add(change)

    def wait(self) -> None:
        """Wait until the bucket has every change. A lost lease or a long outage raises an error."""
        with self._news:
            self._journals = dict.fromkeys(self._journals, 0)
            self._add(self._send_journals)
            while self._changes and not self._is_closed:
                for _, seconds, problem in [*self._failures.values()]:
                    if seconds > OUTAGE_SECONDS:
                        raise GrpoFlowError(
                            f"{problem}\nThe work that the bucket lacks is kept in {self._root}. "
                            "The next command that writes to the run from this machine uploads it."
                        )
                self._news.wait(1)
        self.lease.require()

    def close(self) -> None:
        """Stop the threads, whatever is left to upload."""
        with self._news:
            self._is_closed = True
            self._news.notify_all()
        self._pool.shutdown(wait=False, cancel_futures=True)
