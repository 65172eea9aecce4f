"""Addresses such as `s3://bucket/name`, and their places in the local cache."""

import os
import re
from pathlib import Path
from typing import NamedTuple, Self

from ..errors import UserError
from ..files import hash_value

SCHEMES = ("s3", "gs", "az")
CACHE_VARIABLE = "GRPO_FLOW_CACHE"
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+):/+(.*)", re.DOTALL)  # `Path` turns `s3://a` into `s3:/a`.


def cache_folder() -> Path:
    """Return the folder that holds local copies: GRPO_FLOW_CACHE, or else `~/.cache/grpo-flow`."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "grpo-flow")
    return Path(os.environ.get(CACHE_VARIABLE) or default).expanduser().resolve()


def s3_endpoint() -> str:
    """Return the S3 server that the environment names, or an empty text for Amazon's."""
    names = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
    return next(filter(None, map(os.environ.get, names)), "")


def _store_folder(scheme: str) -> str:
    """Name a scheme's folder in the cache. Two servers may have buckets of the same name."""
    return f"s3-{hash_value(s3_endpoint())[:8]}" if scheme == "s3" and s3_endpoint() else scheme


class BucketPath(NamedTuple):
    """A file or a folder in a bucket."""

    scheme: str
    bucket: str
    key: str

    @classmethod
    def parse(cls, location: str | Path) -> Self | None:
        """Read a URL, or return None for a local path. Raise a `UserError` for a URL that cannot be used."""
        if (match := _URL.fullmatch(str(location).strip())) is None:
            return None
        if (scheme := match[1].lower()) not in SCHEMES:
            raise UserError(
                f"{match[1]}:// is not supported. "
                "Give a local path, or one that begins with s3://, gs:// or az://."
            )
        bucket, *parts = [part for part in match[2].split("/") if part] or [""]
        if not re.fullmatch(r"\w[\w.-]*", bucket, re.ASCII) or {".", ".."} & set(parts):
            raise UserError(
                f"This {scheme}:// address is malformed. Write it as {scheme}://bucket/name, and give any "
                "keys in the environment."
            )
        return cls(scheme, bucket, "/".join(parts))

    @classmethod
    def of_run_file(cls, path: Path) -> Self | None:
        """Return what a path among the cached runs is a copy of, or None if it lies elsewhere."""
        root = cache_folder() / "runs"
        store, bucket, *parts = (
            (*path.relative_to(root).parts, "", "") if path.is_relative_to(root) else ("", "")
        )
        scheme = store.partition("-")[0]
        if scheme in SCHEMES and store == _store_folder(scheme) and bucket:
            return cls(scheme, bucket, "/".join(filter(None, parts)))
        return None

    def cached(self, kind: str) -> Path:
        """Return the place of its copy among the cached `runs` or `files`."""
        return cache_folder() / kind / _store_folder(self.scheme) / self.bucket / self.key

    def join(self, name: str) -> Self:
        """Return the address of something inside this folder."""
        return self._replace(key=f"{self.key}/{name}".strip("/"))

    def __str__(self) -> str:
        return f"{self.scheme}://{self.bucket}/{self.key}".rstrip("/")


def shown(path: Path) -> str:
    """Return a path within a run as its user knows it, which may be an address in a bucket."""
    return str(BucketPath.of_run_file(path) or path)
