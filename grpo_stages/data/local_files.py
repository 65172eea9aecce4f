"""Recognising a user's file or folder by its contents, even after it has moved."""

from pathlib import Path

from ...storage.buckets.locations import BucketPath
from ...storage.buckets.transfers import is_taken, local_copy
from ...storage.files import hash_file, hash_value
from .readers.shards import data_files, is_pattern, is_saved_dataset


def is_at_hand(location: str) -> bool:
    """Say whether a setting's value is a file, a folder or a pattern that can be read now."""
    if BucketPath.parse(location):
        return is_taken(location)
    path = Path(location)
    return path.is_absolute() and (path.exists() or (is_pattern(path) and bool(data_files(path))))


def contents_digest(location: str | Path) -> str:
    """Return a hash of a file, of the folder of a model or a saved data set, or of a set of shards."""
    path = local_copy(location)
    if not (path.is_dir() or is_pattern(path)):
        return hash_file(path)
    if not (is_saved_dataset(path) or (path / "config.json").exists()):
        return hash_value([hash_file(file) for file in data_files(path)])
    # A model's subfolders are skipped, since they hold other checkpoints. So are the cache files that
    # `datasets` writes beside the data.
    found = path.rglob("*") if (path / "dataset_dict.json").exists() else path.iterdir()
    files = [file for file in found if file.is_file() and not file.name.startswith((".", "cache-"))]
    return hash_value({file.relative_to(path).as_posix(): hash_file(file) for file in files})
