"""Knowing a user's file or folder again by what it holds, wherever it is."""

from pathlib import Path

from ...storage.files import hash_file, hash_value


def contents_digest(path: Path) -> str:
    if not path.is_dir():
        return hash_file(path)
    # Below a model's top level lie other checkpoints, and `datasets` drops its caches beside the data.
    found = path.rglob("*") if (path / "dataset_dict.json").exists() else path.iterdir()
    files = [file for file in found if file.is_file() and not file.name.startswith((".", "cache-"))]
    return hash_value({file.relative_to(path).as_posix(): hash_file(file) for file in files})
