"""Runs by name, as the UI's forms take them. A name never leads out of the runs folder."""

import os
import re
from difflib import get_close_matches
from pathlib import Path

from ...storage import RunFolder, UserError
from ...storage.buckets.client import Bucket
from ...storage.buckets.locations import BucketPath
from ...storage.manifest import RECORD

RUNS_VARIABLE = "GRPO_FLOW_RUNS"
RUN_NAME = re.compile(r"\w[\w.-]{0,79}(/\w[\w.-]{0,79}){0,3}")
SHOWN_NAMES = 20


class UnknownRunError(UserError):
    """A name stands for no run. Trying again will not help."""


def runs_folder(location: str | Path | None = None) -> str:
    """Return the folder or the bucket that holds named runs: `location`, GRPO_FLOW_RUNS, or else `runs`."""
    location = location or os.environ.get(RUNS_VARIABLE, "runs")
    return str(BucketPath.parse(location) or Path(location).expanduser().resolve())


def run_path(name: str) -> str:
    """Return the folder of the run with this name.

    Raises `UserError` if the name is malformed, leads out of the runs folder, or lies inside another run.
    """
    root, name = runs_folder(), name.strip()
    if not RUN_NAME.fullmatch(name) or not RunFolder(f"{root}/{name}").path.resolve().is_relative_to(
        RunFolder(root).path
    ):
        raise UnknownRunError(
            f"{name!r} cannot name a run. Use up to 80 letters, digits, dots, dashes and underscores, "
            "without the path of the runs folder."
        )
    for parent in Path(name).parents[:-1]:
        if RunFolder(f"{root}/{parent}").exists():
            raise UserError(f"{name!r} would lie inside the run {parent}. Choose another name.")
    return str(RunFolder(f"{root}/{name}"))


def run_names() -> list[str]:
    """Return the names of the runs in the runs folder."""
    if place := BucketPath.parse(root := runs_folder()):
        files = list(map(Path, Bucket(place).listing()))
    else:
        levels = ("*/" * depth + RECORD for depth in range(1, 5))
        files = [file.relative_to(root) for level in levels for file in Path(root).glob(level)]
    folders = {file.parent for file in files if file.name == RECORD}
    return sorted(each.as_posix() for each in folders if folders.isdisjoint(each.parents))


def no_such_run(name: str) -> str:
    """Return two sentences that say that a run does not exist, and which runs do."""
    names = run_names()
    shown = sorted(get_close_matches(name, names, SHOWN_NAMES, cutoff=0))
    more = f", and {len(names) - len(shown)} more" * (len(names) > len(shown))
    return f"There is no run {name!r}. " + (
        f"The runs are: {', '.join(shown)}{more}." if names else "Train one first."
    )


def existing_run(name: str) -> str:
    """Return the folder of the run with this name. Raise `UnknownRunError` if there is none."""
    if not RunFolder(path := run_path(name)).exists():
        raise UnknownRunError(no_such_run(name.strip()))
    return path
