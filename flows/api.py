"""The commands, as Python functions.

A `config` is a YAML file, a bundled name, a dict or a `Config`. `overrides` are a list of KEY=VALUE texts, or
a dict from keys to values. With `direct`, a command runs without Prefect.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..grpo_stages.config import Config, load_config
from ..grpo_stages.config.loading import ConfigSource, Overrides, override_texts, settings_of
from ..grpo_stages.operations.check import check_config
from ..grpo_stages.operations.convert.converting import convert
from ..grpo_stages.operations.evaluation import evaluating
from ..grpo_stages.operations.evaluation.results import Evaluation
from ..grpo_stages.operations.exporting.export import export
from ..grpo_stages.operations.forking import compare_with_parent, open_fork
from ..grpo_stages.operations.labels import importing
from ..grpo_stages.operations.labels.exporting import export_labels
from ..grpo_stages.operations.opening import OpenRun, open_to_advance, open_to_train, sets_rounds
from ..storage import Audit, Comparison, RunFolder, Status, read_status
from ..storage.audit import check_files
from ..storage.detaching import detach
from ..storage.labelling import Waiting
from ..storage.pruning import prune
from .interrupts import noting_interrupts
from .running import drive

__all__ = [
    "Config",
    "advance",
    "audit",
    "check",
    "convert",
    "detach",
    "evaluate",
    "export",
    "export_labels",
    "fork",
    "import_labels",
    "prune",
    "report",
    "rerun",
    "train",
]


def check(config: ConfigSource, overrides: Overrides = (), *, call: bool = False) -> dict[str, Any]:
    """Check a config and its data, and return what `grpo-flow check --json` prints.

    With `call`, it also tries each reward function. It loads no weights and writes nothing.
    """
    return check_config(load_config(config, overrides), call)


def _finish(opened: OpenRun, direct: bool, flow: str, *parameters: Any) -> None:
    """Run what is left of an open run, either directly or through the Prefect flow named `flow`.

    The caller has already opened the run, and the flow opens it again. That way a mistake is reported without
    waiting for Prefect to start.
    """
    if direct or opened.folder.record().outcome == "finished":
        drive(opened)
        return
    with noting_interrupts():
        from . import training
        from .server.backend import prefect_backend

        with prefect_backend(str(opened.folder)):
            getattr(training, flow)(*parameters)


def train(
    config: ConfigSource, run: str | Path | None = None, overrides: Overrides = (), *, direct: bool = False
) -> Status:
    """Start a run, or resume it. Its default folder is `runs/NAME` for a named config, or else `runs/run`."""
    is_named, texts = isinstance(config, str | Path), override_texts(overrides)
    run = Path("runs", Path(str(config)).stem if is_named else "run") if run is None else run
    given = str(config) if is_named else settings_of(config)
    with open_to_train(run, load_config(given, texts), sets_rounds(texts)) as opened:
        _finish(opened, direct, "train_flow", given, str(opened.folder), texts)
    return read_status(run)


def advance(
    run: str | Path,
    rounds: int | None = None,
    overrides: Overrides = (),
    *,
    direct: bool = False,
    new_prompts: bool = False,
) -> Status:
    """Train `rounds` more rounds, or finish those that are planned.

    The overrides act from the next round on. With `new_prompts`, that round also reads the data again.
    """
    texts = override_texts(overrides)
    with open_to_advance(run, rounds, texts, new_prompts=new_prompts) as opened:
        _finish(opened, direct, "advance_flow", str(opened.folder), rounds, texts)
    return read_status(run)


def rerun(
    run: str | Path, address: str, into: str | Path, overrides: Overrides = (), *, direct: bool = False
) -> Comparison:
    """Run one stage again into `into/address`. Returns how its output differs from the original."""
    texts = override_texts(overrides)
    with open_fork(run, address, into, texts, is_rerun=True) as opened:
        _finish(opened, direct, "rerun_flow", str(run), address, str(opened.folder), texts)
    return compare_with_parent(opened.folder)


def fork(
    run: str | Path, at: str, into: str | Path, overrides: Overrides = (), *, direct: bool = False
) -> Status:
    """Run the stage `at` and all after it in a new run, which reads what came before from `run`.

    `at` may also be `round-002`, `best` or `last`. The fork then begins after that round.
    """
    texts = override_texts(overrides)
    with open_fork(run, at, into, texts) as opened:
        _finish(opened, direct, "fork_flow", str(run), at, str(opened.folder), texts)
    return read_status(into)


def evaluate(
    model: str | Path,
    other: str | Path | None = None,
    *,
    data: str | Path | None = None,
    at: str | Sequence[str] = (),
    overrides: Overrides = (),
    config: ConfigSource | None = None,
    into: str | Path | None = None,
) -> Evaluation:
    """Score a run's policy, or any model, on the prompts in `data`. With `other`, compare the two.

    `at` names the policy of each run. Both are measured with the settings of `config`, or else of the first
    run. `into` is a folder that keeps the rollouts.
    """
    models, addresses = [model, *filter(None, [other])], [at] if isinstance(at, str) else at
    return evaluating.evaluate(models, data, addresses, overrides, config, into, drive)


def import_labels(
    run: str | Path, file: str | Path, *, wait: bool = False, port: int | None = None
) -> importing.Imported:
    """Take in a sheet from `export_labels` with its labels filled in, or a file of preference pairs.

    A waiting run goes on without the labels that are still missing, unless `wait` says that more will come.
    If a flow run is suspended for the labels, it is resumed, on the server at `port` or PREFECT_API_URL.
    """
    result = importing.import_labels(run, file, wait=wait)
    if result.goes_on and (waiting := Waiting.of(RunFolder(run))) and waiting.flow_run:
        from .server.suspension import resume

        result.resumed = resume(waiting.flow_run, port)
    return result


def audit(
    run: str | Path, *, recompute: bool = False, trust_code: bool = False, processes: int | None = None
) -> Audit:
    """Check every hash, schema and lineage link of a run.

    With `recompute`, a run whose files are sound also has its stages computed again from their stored inputs.
    `trust_code` lets that call the run's own functions, and `processes` is the number of Ray ranks on which
    updates are re-applied.
    """
    result = check_files(run)
    if recompute and result.sound:
        from ..grpo_stages.operations.recompute import recompute as add_recomputation

        add_recomputation(result, trust_code, processes)
    return result


def report(
    runs: str | Path | Sequence[str | Path],
    out: str | Path = "report.html",
    *,
    steps: int | str | Sequence[int | str] = (),
    phrases: str | Sequence[str] = (),
) -> Path | str:
    """Write an HTML report on one run or several, and return its absolute path or its address in a bucket.

    The report holds every rollout of the `steps`, uncut. Each is a step's number in the run, or an address.
    It plots how many rollouts of each step have each of the `phrases`.
    """
    from .reporting.report.page import write_report

    whole = [steps] if isinstance(steps, int | str) else steps
    return write_report(
        [runs] if isinstance(runs, str | Path) else runs,
        out,
        whole,
        [phrases] if isinstance(phrases, str) else phrases,
    )
