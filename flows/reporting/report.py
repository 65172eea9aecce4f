"""One HTML file that shows one run or several, and needs no network."""

import base64
import hashlib
from collections.abc import Sequence
from importlib import resources
from itertools import cycle
from pathlib import Path
from typing import Any

import jinja2

from ...grpo_stages.config import stored_config
from ...storage import RunFolder, UserError, flatten, read_status
from ...storage.buckets.locations import BucketPath
from ...storage.buckets.transfers import written_to
from .groups import read_groups, spread
from .plots import COLOURS, Curves, plot, titles_for
from .status import round_table

# These limits apply to each run. They keep the file small enough to open and to send.
MAX_OUTPUTS = 4000
MAX_STEPS = 60
MAX_CHARACTERS = 4000
_FILES = resources.files("grpo_flow.flows.reporting")


def _names(folders: Sequence[RunFolder]) -> list[str]:
    names = [folder.path.name for folder in folders]
    return names if len(set(names)) == len(names) else [str(folder) for folder in folders]


def _describe(folder: RunFolder, name: str, colour: str) -> dict[str, Any]:
    status, record = read_status(str(folder)), folder.record()
    algorithm = stored_config(folder).algorithm.resolved().model_dump()
    group_size = record.config["sampling"]["group_size"]
    steps = spread(folder.addresses("advantage"), min(MAX_STEPS, max(2, MAX_OUTPUTS // group_size)))
    per_step = max(1, MAX_OUTPUTS // (max(1, len(steps)) * group_size))
    return {
        "name": name,
        "colour": colour,
        "status": status,
        "model": record.config["model"]["name"],
        "settings": {key: str(value) for key, value in flatten(record.config | {"algorithm": algorithm})},
        **dict(zip(("headings", "rounds"), round_table(status.rounds), strict=True)),
        "hacking": [event.details for event in record.events if event.kind == "reward_hacking"],
        "groups": read_groups(folder, list(map(folder.require, steps)), per_step, MAX_CHARACTERS),
        "groups_in_all": sum(
            each.manifest.files["groups.parquet"].rows or 0 for each in folder.artifacts("advantage")
        ),
    }


def _page(folders: Sequence[RunFolder]) -> str:
    names = _names(folders)
    runs = [_describe(*each) for each in zip(folders, names, cycle(COLOURS))]
    curves = [Curves.of(folder) for folder in folders]
    keys = dict.fromkeys(key for run in runs for key in run["settings"])
    script = (_FILES / "report.js").read_text(encoding="utf-8")
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    return environment.from_string((_FILES / "report.html").read_text(encoding="utf-8")).render(
        runs=runs,
        plots={title: plot([title], curves, "svg") for title in titles_for(curves)},
        differing=[key for key in keys if len({run["settings"].get(key) for run in runs}) > 1],
        browser=[
            {"name": run["name"], "groups": run["groups"], "total": run["groups_in_all"]} for run in runs
        ],
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def write_report(runs: Sequence[str | Path], out: str | Path) -> Path | str:
    """Write the report on these runs to `out`, which must be named as HTML. Return its path or address."""
    if not runs:
        raise UserError("A report needs at least one run folder.")
    if Path(out).suffix.lower() not in (".html", ".htm"):
        raise UserError(
            f"The report is HTML, so it will not be written to {out}. Give a name that ends in .html."
        )
    page = _page([RunFolder(run) for run in runs])
    try:
        with written_to(out) as path:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(page, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise UserError(f"Cannot write {out}: {error.strerror}. Give another --out.") from error
    return str(place) if (place := BucketPath.parse(out)) else path
