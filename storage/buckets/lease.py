"""The lease that gives a run in a bucket one writer at a time.

It is an object that is changed only by conditional writes, so of two writers that want it, one fails. Clocks
decide only when a lease may be taken over. The old holder learns of that from the object itself.
"""

import logging
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path

import psutil
from pydantic import BaseModel, ValidationError

from ..errors import BucketDownError, GrpoFlowError, RunInUseError, UserError
from .client import Bucket, ConflictError, Version

LEASE = "lease.json"
LEASE_VARIABLE = "GRPO_FLOW_LEASE_SECONDS"
DEFAULT_SECONDS = 90.0
RENEWALS = 18  # In one term of the lease.
log = logging.getLogger("grpo_flow")


class LeaseLostError(GrpoFlowError):
    """Another writer has taken the run over."""


def _machine() -> str:
    """Name the set of processes in which a process id has a meaning."""
    boot, namespace = Path("/proc/sys/kernel/random/boot_id"), Path("/proc/self/ns/pid")
    return f"{boot.read_text().strip()} {namespace.readlink()}" if boot.exists() else uuid.uuid4().hex


class Claim(BaseModel):
    """The content of `lease.json`: the run's present or last writer."""

    token: str = ""
    host: str = ""
    machine: str = ""
    pid: int = 0
    seconds: float = 0
    expires_at: float = 0  # In Unix time. It is 0 once the writer has given the lease back.

    @property
    def is_live(self) -> bool:
        """Whether its writer may still be at work."""
        has_ended = self.machine == _machine() and not psutil.pid_exists(self.pid)
        return time.time() < self.expires_at and not has_ended


def read_claim(bucket: Bucket) -> tuple[Claim, Version | str]:
    """Return the lease as it stands, and the condition for a write that replaces it."""
    content, version = bucket.read(LEASE) or (b"{}", "create")
    try:
        return Claim.model_validate_json(content), version
    except ValidationError:
        return Claim(), version


def _term() -> float:
    with suppress(ValueError):
        if 1 <= (seconds := float(os.environ.get(LEASE_VARIABLE) or DEFAULT_SECONDS)) <= 86400:
            return seconds
    raise UserError(f"Set {LEASE_VARIABLE} to a number of seconds from 1 to 86400, or unset it.")


class Lease:
    """One writer's hold on a run. A thread renews it until `stop`."""

    def __init__(self, bucket: Bucket) -> None:
        self._bucket = bucket
        self._claim = Claim(
            token=uuid.uuid4().hex,
            host=socket.gethostname(),
            machine=_machine(),
            pid=os.getpid(),
            seconds=_term(),
        )
        self.token = self._claim.token
        self._version: Version | str = "create"
        self._is_lost = False
        self._writing, self._stopping = threading.Lock(), threading.Event()

    def _in_use(self, claim: Claim) -> RunInUseError:
        return RunInUseError(
            f"{self._bucket.place} is in use by process {claim.pid} on {claim.host}. "
            "Wait for it to end, stop it, or choose another run."
        )

    def _wait_until_free(self, abandoned: Collection[str | None]) -> Claim:
        """Wait for a dead writer's lease to end. A lease that is renewed meanwhile has a live writer."""
        first, self._version = read_claim(self._bucket)
        claim, began, has_said = first, time.monotonic(), False
        while claim.is_live and claim.token not in abandoned and time.monotonic() - began < claim.seconds:
            if claim != first:
                raise self._in_use(claim)
            if not has_said and time.monotonic() - began > 2 * claim.seconds / RENEWALS:
                left, has_said = min(claim.seconds, claim.expires_at - time.time()), True
                log.info("The run's writer on %s is silent. Its lease ends in %.0f s.", claim.host, left)
            time.sleep(min(1, claim.seconds / RENEWALS))
            claim, self._version = read_claim(self._bucket)
        return claim

    def acquire(self, abandoned: Collection[str | None], before_taking: Callable[[Claim], None]) -> None:
        """Take the lease. `before_taking` is given the claim that it is about to replace.

        `abandoned` has the tokens of writers that are known to have ended.
        """
        before_taking(self._wait_until_free(abandoned))
        try:
            self.renew()
        except LeaseLostError:
            raise self._in_use(read_claim(self._bucket)[0]) from None
        for mode in ("create", Version(e_tag='"0"', version="1")):
            with suppress(ConflictError):
                self._bucket.write(LEASE, Claim().model_dump_json().encode(), mode)
                raise UserError(
                    f"The server of {self._bucket.place} ignores conditional writes, so two writers could "
                    "damage the run. Use a server that supports If-Match and If-None-Match."
                )
        threading.Thread(target=self._keep, daemon=True).start()

    def _write(self, expires_at: float) -> None:
        content = self._claim.model_copy(update={"expires_at": expires_at}).model_dump_json().encode()
        while True:
            self.require()
            try:
                self._version = self._bucket.write(LEASE, content, self._version)
                return
            except ConflictError:  # The cause may be an earlier write of ours, whose answer was lost.
                claim, self._version = read_claim(self._bucket)
                self._is_lost = claim.token != self.token

    def renew(self) -> None:
        """Extend the lease. Raise `LeaseLostError` if another writer has it."""
        with self._writing:
            if not self._stopping.is_set():
                self._write(time.time() + self._claim.seconds)

    def _keep(self) -> None:
        while not self._stopping.wait(self._claim.seconds / RENEWALS) and not self._is_lost:
            with suppress(GrpoFlowError, OSError):  # The uploads report an outage or a lost lease.
                self.renew()

    def require(self) -> None:
        """Raise `LeaseLostError` if the lease is known to be lost. This makes no request."""
        if self._is_lost:
            raise LeaseLostError(
                f"Another writer has taken {self._bucket.place} over, as this one was silent for too long. "
                "This one has stopped, and commits nothing more. `grpo-flow status` shows the run."
            )

    def confirm(self) -> None:
        """Ask the bucket whether the lease is still ours. Raise `LeaseLostError` if it is not."""
        claim, _ = read_claim(self._bucket)
        self._is_lost |= claim.token != self.token
        self.require()
        if claim.expires_at - time.time() < claim.seconds / 2:  # It must not end during the next write.
            self.renew()

    def stop(self) -> None:
        """Stop renewing the lease, which then ends by itself."""
        self._stopping.set()

    def release(self) -> None:
        """Give the lease back, so that the next writer need not wait."""
        self.stop()
        with self._writing, suppress(BucketDownError):  # Then it ends by itself.
            self._write(0)
