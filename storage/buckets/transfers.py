"""Reading a user's files from a bucket, and writing results to one, by way of the local disk."""

import re
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path

from ..errors import UserError
from ..files import hash_value
from .client import OUTAGE_SECONDS, PARALLEL_REQUESTS, Bucket
from .locations import BucketPath, cache_folder


def _objects(place: BucketPath) -> tuple[BucketPath, dict[str, str]]:
    """Return a folder, and the ETags of the objects in it that a file, a folder or a pattern means."""
    folder, _, name = place.key.rpartition("/")
    if not (wildcard := re.search(r"[^/]*[*?[].*", place.key)):
        if listed := Bucket(place).listing():
            return place, listed
        etag = Bucket(place).etag("") if name else None
        return place._replace(key=folder), {name: etag} if etag else {}
    base, pattern = (
        place._replace(key=place.key[: wildcard.start()].strip("/")),
        wildcard[0].replace("**/", "*"),
    )
    return base, {name: etag for name, etag in Bucket(base).listing().items() if fnmatchcase(name, pattern)}


def local_copy(location: str | Path) -> Path:
    """Return a local path for a file, a folder or a pattern. What lies in a bucket is downloaded once."""
    if (place := BucketPath.parse(location)) is None:
        return Path(location)
    base, listed = _objects(place)
    folders = {name.rpartition("/")[0] for name in listed}  # A console may store each as an empty object.
    names = [name for name in listed if name and name not in folders]
    if not names:
        raise UserError(f"There is nothing at {place}. Check the address.")
    root = cache_folder() / "files" / hash_value([str(place.cached("files")), listed])[:16]
    bucket = Bucket(base, OUTAGE_SECONDS)

    def link(name: str) -> None:
        """Give this state of the folder a file. Each version of an object is downloaded only once."""
        kept = cache_folder() / "objects" / hash_value([str(base.join(name).cached("files")), listed[name]])
        if not kept.exists():
            bucket.download(name, kept, cache_folder() / "downloads")
        (target := root / base.bucket / base.key / name).parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError, FileNotFoundError):
            target.hardlink_to(kept)

    with ThreadPoolExecutor(PARALLEL_REQUESTS) as pool:
        list(pool.map(link, names))
    return root / place.bucket / place.key


def is_taken(location: str | Path) -> bool:
    """Say whether a location is a file, or a folder that holds anything."""
    if place := BucketPath.parse(location):
        return any(_objects(place)[1])
    path = Path(location).expanduser()
    return path.exists() and (not path.is_dir() or any(path.iterdir()))


@contextmanager
def written_to(location: str | Path, last: str = "") -> Iterator[Path]:
    """Yield the local path at which to write a file or a folder. If it is for a bucket, upload it afterwards.

    The file named `last` goes after the others.
    """
    if (place := BucketPath.parse(location)) is None:
        yield Path(location).expanduser().absolute()
        return
    Bucket(place).listing()  # A wrong address fails before the work.
    cache_folder().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache_folder()) as scratch:
        yield (path := Path(scratch, Path(place.key).name or place.bucket))
        files = {file.relative_to(path).as_posix(): file for file in path.rglob("*") if file.is_file()}
        files, bucket = files if path.is_dir() else {"": path}, Bucket(place, OUTAGE_SECONDS)
        with ThreadPoolExecutor(PARALLEL_REQUESTS) as pool:
            for is_last in (False, True):
                names = [name for name in files if (name == last) == is_last]
                list(pool.map(bucket.upload, names, map(files.get, names)))
