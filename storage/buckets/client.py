"""Requests to a bucket, through obstore, with errors that say what to do."""

import os
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar

from ..errors import BucketDownError, GrpoFlowError, UserError, first_line, is_full_disk
from .locations import BucketPath, s3_endpoint

T = TypeVar("T")
Version = dict[str, str | None]  # An object's `e_tag` and `version`, for a conditional write.
OUTAGE_SECONDS = 300.0  # How long work that is under way waits for a server that does not answer.
PARALLEL_REQUESTS = 8
PART_BYTES = 2**24
_MAX_PARTS = 10_000
_KEY_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_SKIP_SIGNATURE", "AWS_CONTAINER_")


class ConflictError(Exception):
    """A conditional write was refused, because the object is not in the state that was expected."""


@lru_cache(maxsize=8)
def _store(scheme: str, bucket: str, variables: tuple[tuple[str, str], ...]) -> Any:
    """Connect to a bucket. obstore reads the `variables` itself, so they only tell connections apart."""
    try:
        from obstore.store import from_url
    except ImportError as error:
        raise UserError(f'{scheme}:// needs the s3 extra. Run pip install ".[s3]".') from error
    # Without keys, obstore asks Amazon's metadata address for them.
    is_elsewhere = s3_endpoint() or os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() == "true"
    if scheme == "s3" and is_elsewhere and not any(name.startswith(_KEY_VARIABLES) for name, _ in variables):
        raise UserError(
            f"There are no keys for s3://{bucket}. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
        )
    is_plain = scheme == "s3" and s3_endpoint().startswith("http://")
    return from_url(
        f"{scheme}://{bucket}",
        client_options={"allow_http": is_plain, "timeout": "1day", "read_timeout": "60s"},
        retry_config={"max_retries": 3, "retry_timeout": timedelta(seconds=10)},
    )


class Bucket:
    """A folder in a bucket. Names are relative to it. A failed request is repeated for `patience` seconds."""

    def __init__(self, place: BucketPath, patience: float = 0) -> None:
        self.place, self._patience = place, patience
        variables = (each for each in os.environ.items() if each[0].startswith(("AWS_", "GOOGLE_", "AZURE_")))
        self._variables = tuple(sorted(each for each in variables if each[1]))

    def _explained(self, error: Exception) -> Exception:
        from obstore import exceptions

        text, place = str(error), self.place
        if isinstance(error, exceptions.AlreadyExistsError | exceptions.PreconditionError):
            return ConflictError()
        if re.search("NoSuchBucket|ContainerNotFound", text):
            return UserError(f"There is no bucket {place.bucket}. Create it, or correct {place}.")
        is_denied = isinstance(error, exceptions.PermissionDeniedError | exceptions.UnauthenticatedError)
        if is_denied or re.search("401 Unauthorized|403 Forbidden", text):
            return UserError(
                f"Access to {place} was refused. Check the keys in the environment, and their rights."
            )
        if isinstance(error, FileNotFoundError | TypeError) or is_full_disk(error):
            return error
        return BucketDownError(
            f"Cannot reach {place} ({first_line(error)[:300]}). Check the endpoint, the region and the "
            "network, and run the same command again."
        )

    def _ask(self, request: Callable[[Any], T]) -> T:
        deadline = time.monotonic() + self._patience
        while True:
            try:
                return request(_store(self.place.scheme, self.place.bucket, self._variables))
            except GrpoFlowError:
                raise
            except Exception as error:
                explained = self._explained(error)
                if not isinstance(explained, BucketDownError) or time.monotonic() >= deadline:
                    raise explained from None
            time.sleep(1)

    def _key(self, name: str) -> str:
        return self.place.join(name).key

    def listing(self) -> dict[str, str]:
        """Return the name and the ETag of every object below the folder."""
        found = self._ask(lambda store: store.list(self.place.key or None, chunk_size=1000).collect())
        start = len(self.place.key)
        return {each["path"][start:].strip("/"): (each["e_tag"] or "").strip('"') for each in found}

    def etag(self, name: str) -> str | None:
        """Return an object's ETag, or None if there is no such object."""
        try:
            return self._ask(lambda store: store.head(self._key(name)))["e_tag"].strip('"')
        except FileNotFoundError:
            return None

    def read(self, name: str) -> tuple[bytes, Version] | None:
        """Return a small object with its version, or None if there is no such object."""

        def request(store: Any) -> tuple[bytes, Version]:
            result = store.get(self._key(name))
            version = {key: result.meta[key] for key in ("e_tag", "version")}
            return bytes(result.bytes()), version

        try:
            return self._ask(request)
        except FileNotFoundError:
            return None

    def download(self, name: str, target: Path, scratch: Path) -> None:
        """Copy an object to a file, if it exists. The file is written in `scratch`, and appears whole."""
        scratch.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=scratch, prefix=".download-") as folder:

            def request(store: Any) -> None:
                with Path(folder, "new").open("wb") as file:
                    file.writelines(store.get(self._key(name)).stream(PART_BYTES))

            try:
                self._ask(request)
            except FileNotFoundError:
                return
            target.parent.mkdir(parents=True, exist_ok=True)
            Path(folder, "new").replace(target)

    def write(self, name: str, content: bytes, mode: str | Version = "overwrite") -> Version:
        """Write an object. If `mode` is `create` or the version to replace, this may raise a conflict."""
        mode = mode if isinstance(mode, str) else {key: value for key, value in mode.items() if value}
        return self._ask(lambda store: store.put(self._key(name), content, mode=mode, use_multipart=False))

    def upload(self, name: str, path: Path, before_end: Callable[[], None] = lambda: None) -> Version:
        """Copy a file of any size in parts. The object appears only if `before_end` then raises no error."""
        size = max(PART_BYTES, path.stat().st_size // _MAX_PARTS + 1)

        def parts() -> Iterator[bytes]:
            with path.open("rb") as file:
                yield from iter(lambda: file.read(size), b"")
            with ThreadPoolExecutor(
                1
            ) as pool:  # obstore is calling us, and allows no request from its thread.
                pool.submit(before_end).result()

        if path.stat().st_size <= PART_BYTES:
            return self.write(name, b"".join(parts()))
        return self._ask(
            lambda store: store.put(self._key(name), parts(), chunk_size=size, max_concurrency=4)
        )

    def delete(self, name: str) -> None:
        """Delete an object, if it exists."""
        try:
            self._ask(lambda store: store.delete(self._key(name)))
        except FileNotFoundError:
            return
