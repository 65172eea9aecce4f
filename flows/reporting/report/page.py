"""Putting the report's text, data and scripts together, and writing the file."""

import base64
import gzip
import hashlib
import json
import math
import shlex
from collections.abc import Sequence
from dataclasses import asdict
from importlib import resources
from itertools import cycle
from pathlib import Path
from typing import Any

import jinja2
from plotly.offline import get_plotlyjs

from ....grpo_stages.config import stored_config
from ....storage import RunFolder, UserError, flatten, read_status
from ....storage.buckets.locations import BucketPath
from ....storage.buckets.transfers import written_to
from ..charts import COLOURS, charts_of
from ..figures import Figures
from ..status import describe_state, heldout_table, round_table
from .answer import answer_of
from .choosing import asked_for, batches_of

GROUP_BYTES = (
    5_000_000  # Compressed, for all runs together. With the charting library, a file has under 10 MB.
)
_FILES = resources.files("grpo_flow.flows.reporting.report")


def _names(folders: Sequence[RunFolder]) -> list[str]:
    names = [folder.path.name for folder in folders]
    return names if len(set(names)) == len(names) else [str(folder) for folder in folders]


def _describe(run: Figures, path: str, colour: str) -> dict[str, Any]:
    status, algorithm = read_status(str(run.folder)), stored_config(run.folder).algorithm.resolved()
    settings = flatten(run.record.config | {"algorithm": algorithm.model_dump()})
    hacking = [warning["message"] for warning in run.warnings]
    is_training = not (status.is_rerun or run.record.is_evaluation)
    tables = (round_table(status.rounds), heldout_table(status.rounds)) if is_training else ()
    return {
        "name": run.name,
        "colour": colour,
        "status": status,
        "state": status.state if run.record.is_evaluation else describe_state(status),
        "answer": answer_of(run, status, path),
        "notes": [
            text
            for text in (status.error, status.waiting_for, *status.warnings)
            if text and text not in hacking
        ],
        "hacking": run.warnings,
        "tables": [(headings, rows) for headings, rows in tables if rows],
        "settings": {key: str(value) for key, value in settings},
    }


def _finite(value: Any) -> Any:
    """Round numbers to seven digits, which compress better, and turn those that JSON lacks into None."""
    if isinstance(value, dict):
        return {key: _finite(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(_finite, value))
    if isinstance(value, float):
        return float(f"{value:.7g}") if math.isfinite(value) else None
    return value


def _packed(content: bytes) -> str:
    return base64.b64encode(gzip.compress(content, 6, mtime=0)).decode()


def _text(*names: str) -> str:
    return "\n".join((_FILES / name).read_text(encoding="utf-8") for name in names)


def _page(locations: Sequence[str | Path], steps: Sequence[int | str], phrases: Sequence[str]) -> str:
    folders, paths = list(map(RunFolder, locations)), [shlex.quote(str(each)) for each in locations]
    runs = [Figures.of(*each) for each in zip(folders, _names(folders), strict=True)]
    described = [_describe(*each) for each in zip(runs, paths, cycle(COLOURS))]
    browsed = [
        {"name": run.name, "path": path, "marks": run.marks(), "asked": sorted(whole)}
        | {"batches": list(batches_of(run, GROUP_BYTES / len(runs), whole, phrases))}
        for run, path, whole in zip(runs, paths, asked_for(runs, steps), strict=True)
    ]
    charts = charts_of(runs)  # Some of their figures come from the groups, so they are made afterwards.
    data = {"colours": COLOURS, "runs": browsed, "charts": list(map(asdict, charts))}
    keys = dict.fromkeys(key for run in described for key in run["settings"])
    library, script = get_plotlyjs(), _text("charts.js", "groups.js", "start.js")
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    return environment.from_string(_text("page.html")).render(
        runs=described,
        sections={
            section: [(at, chart) for at, chart in enumerate(charts) if chart.section == section]
            for section in dict.fromkeys(chart.section for chart in charts)
        },
        keys=keys,
        differing=[key for key in keys if len({run["settings"].get(key) for run in described}) > 1],
        data=_packed(json.dumps(_finite(data), separators=(",", ":")).encode()),
        library=_packed(library.encode()),
        style=_text("page.css"),
        script=script,
        hashes=[
            base64.b64encode(hashlib.sha256(each.encode()).digest()).decode() for each in (library, script)
        ],
    )


def write_report(
    runs: Sequence[str | Path], out: str | Path, steps: Sequence[int | str] = (), phrases: Sequence[str] = ()
) -> Path | str:
    """Write the report on these runs to `out`, which must be named as HTML. Return its path or address."""
    if not runs:
        raise UserError("A report needs at least one run folder.")
    if Path(out).suffix.lower() not in (".html", ".htm"):
        raise UserError(
            f"The report is HTML, so it will not be written to {out}. Give a name that ends in .html."
        )
    page = _page(runs, steps, phrases)
    try:
        with written_to(out) as path:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(page, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise UserError(f"Cannot write {out}: {error.strerror}. Give another --out.") from error
    return str(place) if (place := BucketPath.parse(out)) else path
