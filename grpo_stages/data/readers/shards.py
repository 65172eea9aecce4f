"""Finding the files that a pattern or a folder stands for."""

import glob
import re
from pathlib import Path

from ....storage import UserError

JSON_SUFFIXES, DELIMITED_SUFFIXES = (".jsonl", ".json", ".ndjson"), (".csv", ".tsv", ".tab", ".txt")
PARQUET_SUFFIXES = (".parquet", ".pq")
DATA_SUFFIXES = (*JSON_SUFFIXES, *DELIMITED_SUFFIXES, *PARQUET_SUFFIXES, ".xlsx")
_SPLIT = re.compile(r"(?<![a-z])(train|test|val(?:id(?:ation)?)?|dev|eval)(?:ing)?(?![a-z])")
_NOT_DATA = re.compile(r"[._~]|(?:readme|license|metadata|dataset_infos?|config)\.", re.IGNORECASE)


def suffix_of(path: Path) -> str:
    """Return the suffix that says a file's format, in lower case and without `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def is_pattern(path: Path) -> bool:
    """Say whether a path has wildcards, and is not itself the name of a file."""
    return re.search(r"[*?[]", str(path)) is not None and not path.exists()


def is_saved_dataset(path: Path) -> bool:
    """Say whether `save_to_disk` wrote this folder."""
    return (path / "state.json").exists() or (path / "dataset_dict.json").exists()


def _in_order(files: list[Path]) -> list[Path]:
    """Sort files so that part-2 comes before part-10."""
    return sorted(files, key=lambda file: re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(file)))


def data_files(path: Path) -> list[Path]:
    """Return the files that match a pattern, or all the data files under a folder."""
    if is_pattern(path):
        found = map(Path, glob.glob(str(path), recursive=True))  # noqa: PTH207 (Path's takes no absolute one)
        return _in_order([file for file in found if file.is_file() and not file.name.startswith("~$")])
    found_below = (file for file in path.rglob("*") if suffix_of(file) in DATA_SUFFIXES and file.is_file())
    return _in_order(
        [file for file in found_below if not any(map(_NOT_DATA.match, file.relative_to(path).parts))]
    )


def shards(path: Path, split: str) -> list[Path]:
    """Return the files to read. Of a folder whose files are named by split, only those of `split` count."""
    files = data_files(path)
    if not files:
        raise UserError(
            f"{path} matches no data file. Check the path. In a config file, it is relative to that file."
        )
    if is_pattern(path):
        return files
    splits = {file: _SPLIT.findall(file.relative_to(path).as_posix().lower())[-1:] for file in files}
    if names := sorted({name for found in splits.values() for name in found}):
        if unnamed := [file.name for file in files if not splits[file]]:
            raise UserError(
                f"{path} has some files named after a split, and others that are not, such as {unnamed[0]}. "
                f"Give a pattern for those that you want, such as {path}/*{suffix_of(files[0])}."
            )
        files = [file for file in files if split.startswith(splits[file][0])]
        if not files:
            raise UserError(f"{path} has the splits {', '.join(names)}. Pick one with `split`.")
    # Folders such as `year=2024` are partitions of one table.
    kinds = {(re.sub(r"/[^/]*=[^/]*", "", str(file.parent)), suffix_of(file)): file for file in files}
    if len(kinds) > 1:
        examples = " and ".join(str(file.relative_to(path)) for file in list(kinds.values())[:3])
        raise UserError(
            f"{path} holds different sets of files, such as {examples}. "
            f"Give a pattern for those that you want, such as {files[0].parent}/*{suffix_of(files[0])}."
        )
    return files
