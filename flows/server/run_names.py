"""Runs by name, as the UI's forms take them. A name never leads out of the runs folder."""

import os
import re
from pathlib import Path

from ...storage import RunFolder, UserError
from ...storage.buckets.locations import BucketPath

RUNS_VARIABLE = "GRPO_FLOW_RUNS"
RUN_NAME = re.compile(r"\w[\w.-]{0,79}(/\w[\w.-]{0,79}){0,3}")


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
        raise UserError(
            f"{name!r} cannot name a run. Use up to 80 letters, digits, dots, dashes and underscores, "
            "for a folder under the runs folder."
        )
    for parent in Path(name).parents[:-1]:
        if RunFolder(f"{root}/{parent}").exists():
            raise UserError(f"{name!r} would lie inside the run {parent}. Choose another name.")
    return str(RunFolder(f"{root}/{name}"))
