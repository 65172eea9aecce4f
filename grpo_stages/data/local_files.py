"""Knowing a user's file or folder again by what it holds, wherever it is."""

from pathlib import Path

from grpo_flow.storage.files import hash_file, hash_value


def contents_digest(path: Path) -> str:
    if not path.is_dir():
        return hash_file(path)
    files = [file for file in path.iterdir() if file.is_file() and not file.name.startswith(".")]
    return hash_value({file.name: hash_file(file) for file in files})
