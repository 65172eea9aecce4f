"""The subcommands. cyclopts reads their arguments from the signatures, and their help from the docstrings.

Each command imports what it needs when it runs, so that `status`, `audit` and `--help` answer at once.
"""

import json
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

from ...storage import UserError, open_run, read_status
from ..reporting import display
from ..reporting.display import print_status, printable

WHOLE = Parameter(converter=lambda _, tokens: int(tokens[-1].value))  # cyclopts would round 1.5.
Number = Annotated[int | None, WHOLE]
Run = Annotated[str, Parameter(help="The run folder.")]
ConfigName = Annotated[
    str, Parameter(help="A YAML file, or judged, calculator, tiny, quickstart, gsm8k or deepseekmath.")
]
Overrides = Annotated[tuple[str, ...], Parameter("--set", json_list=False, help="KEY=VALUE ..., in YAML.")]
Direct = Annotated[bool, Parameter(help="Run without Prefect.")]
AsJson = Annotated[bool, Parameter(name="--json", help="Print JSON.")]
Into = Annotated[str, Parameter(help="A new run folder.")]
Processes = Annotated[Number, Parameter(help="Apply updates again on this many ranks, on Ray.")]
Port = Annotated[Number, Parameter(help="The server's port. The default is 4200.")]


def train(
    config: ConfigName, /, *, run: str | None = None, overrides: Overrides = (), direct: Direct = False
) -> None:
    """Start a run, or resume it.

    Args:
        run: The run folder. The default is runs/ and the config's name.
    """
    from .. import api

    print_status(api.train(config, run, overrides, direct=direct))


def advance(run: Run, /, *, rounds: Number = None, overrides: Overrides = (), direct: Direct = False) -> None:
    """Train more rounds, with the run's own settings.

    Args:
        rounds: How many rounds to add. The default is to finish those that are planned.
    """
    from .. import api

    print_status(api.advance(run, rounds, overrides, direct=direct))


def status(run: Run, /, *, as_json: AsJson = False) -> None:
    """Show how far a run has got."""
    if as_json:
        print(read_status(run).model_dump_json(indent=2))
    else:
        print_status(read_status(run))


def export(
    run: Run,
    out: str,
    /,
    *,
    model: Literal["policy", "reward"] = "policy",
    at: str | None = None,
    adapter: bool = False,
    trust_code: bool = False,
    processes: Processes = None,
) -> None:
    """Write the policy or the reward model as a Hugging Face model folder.

    Args:
        out: A new folder.
        model: Which model to write. The default is the policy.
        at: Export the weights after the stage at this address. The default is the newest.
        adapter: Write only the LoRA adapter, and do not merge it into the model.
        trust_code: Allow the run's own loss function to run, if the weights must be rebuilt.
    """
    from .. import api

    address = api.export(
        run, out, at, model=model, adapter=adapter, trust_code=trust_code, processes=processes
    )
    print(f"Exported the weights of {address} to {out}")


def rerun(
    run: Run,
    address: str,
    /,
    *,
    into: Into,
    overrides: Overrides = (),
    direct: Direct = False,
    as_json: AsJson = False,
) -> None:
    """Run one stage again, and show how its output differs.

    Args:
        address: The stage, such as round-001/step-0002/score.
    """
    from .. import api

    comparison = api.rerun(run, address, into, overrides, direct=direct)
    print(comparison.model_dump_json(indent=2) if as_json else display.describe_comparison(comparison))


def fork(run: Run, /, *, at: str, into: Into, overrides: Overrides = (), direct: Direct = False) -> None:
    """Go on from any stage in a new run.

    Args:
        at: The address of the first stage to run again.
    """
    from .. import api

    print_status(api.fork(run, at, into, overrides, direct=direct))


def audit(
    run: Run,
    /,
    *,
    recompute: bool = False,
    trust_code: bool = False,
    processes: Processes = None,
    as_json: AsJson = False,
) -> int:
    """Check a run's hashes, schemas and lineage.

    Args:
        recompute: Also compute scores, advantages and updates again.
        trust_code: While recomputing, also run the run's own functions.
    """
    from .. import api

    if not recompute and (trust_code or processes is not None):
        flag = "--trust-code" if trust_code else "--processes"
        raise UserError(f"{flag} acts only while recomputing. Add --recompute.")
    result = api.audit(run, recompute=recompute, trust_code=trust_code, processes=processes)
    print(result.model_dump_json(indent=2) if as_json else display.describe_audit(result))
    return 0 if result.sound else 1


def trace(run: Run, rollout_id: str, /, *, as_json: AsJson = False) -> None:
    """Show what sampled and scored a rollout, and what was trained on it.

    Args:
        rollout_id: The rollout, such as round-001/step-0002/sample:g0.3.
    """
    result = open_run(run).trace(rollout_id)
    print(result.model_dump_json(indent=2) if as_json else display.describe_trace(result))


def report(*runs: Run, out: str = "report.html") -> None:
    """Write an HTML report on one run or several.

    Args:
        out: The file to write.
    """
    from ..reporting.report import write_report

    print(printable(f"Wrote {write_report(runs, out)}"))


def export_labels(run: Run, file: str, /, *, count: Number = None) -> None:
    """Write a sheet of rollouts for people to label.

    Args:
        file: A new .xlsx, .csv or .jsonl file.
        count: The most rollouts. The default is all that the run waits on, or else 100 recent ones.
    """
    from ...grpo_stages.operations.labels import exporting

    rows = exporting.export_labels(run, file, count)
    print(
        printable(f"Wrote {rows} rollouts to {file}. Fill in `label` with 1 or 0, or a grade between them.")
    )


def import_labels(run: Run, file: str, /, *, wait: bool = False, port: Port = None) -> None:
    """Take in a sheet with its labels filled in, or a file of preference pairs.

    Args:
        file: A sheet from `labels export`, or a file with the columns `chosen` and `rejected`.
        wait: Keep waiting for the labels that are missing. By default the run goes on without them.
    """
    from .. import api

    print(display.describe_import(api.import_labels(run, file, wait=wait, port=port), run))


def prune(run: Run, /, *, inexact: bool = False, dry_run: bool = False) -> None:
    """Delete the checkpoints that can be rebuilt from the stored updates.

    Args:
        inexact: Also delete the checkpoints that can be rebuilt only up to rounding.
        dry_run: Only say what would be deleted.
    """
    from ...storage import pruning

    print(display.describe_pruning(pruning.prune(run, inexact=inexact, dry_run=dry_run), dry_run))


def serve(
    *, runs: str | None = None, host: str | None = None, port: Port = None, limit: Annotated[int, WHOLE] = 4
) -> None:
    """Start the Prefect UI, and run what it asks for.

    Args:
        runs: The folder in which runs are kept. The default is runs.
        host: The address to listen on. Any but a loopback address needs PREFECT_SERVER_API_AUTH_STRING.
        limit: The most flow runs at a time.
    """
    from . import serving

    try:
        serving.serve(runs, host, port, limit)
    except KeyboardInterrupt:
        print("Stopped. Retry resumes a run that was under way.")


def schedule(
    name: str,
    /,
    *,
    cron: str | None = None,
    every: str | None = None,
    remove: bool = False,
    timezone: str | None = None,
    rounds: Number = 1,
    max_rounds: Number = None,
    patience: Number = None,
    port: Port = None,
) -> None:
    """Advance a served run on a schedule. Give one of --cron, --every and --remove.

    Args:
        name: The run's name under the served runs folder.
        cron: A cron expression, such as "0 2 * * *".
        every: An interval, such as 30m, 6h or 1d.
        remove: Remove the run's schedule.
        timezone: The time zone of the schedule. The default is UTC.
        rounds: How many rounds to add each time.
        max_rounds: Stop once the run has this many rounds.
        patience: Stop after this many rounds with no new best held-out accuracy.
    """
    if (cron is not None) + (every is not None) + remove != 1:
        raise UserError("Give exactly one of --cron, --every and --remove.")
    from ..server import schedules

    limits = {"rounds": rounds, "max_rounds": max_rounds, "patience": patience}
    if too_low := [key for key, value in limits.items() if value is not None and value < 1]:
        raise UserError(f"--{too_low[0].replace('_', '-')} must be 1 or more.")
    schedules.set_schedule(name, None if remove else schedules.timing(cron, every, timezone), limits, port)
    print(printable(f"{'Removed' if remove else 'Set'} the schedule of {name}."))


def check(
    config: ConfigName, /, *, overrides: Overrides = (), call: bool = False, as_json: AsJson = False
) -> None:
    """Read a config and its data, and train nothing.

    Args:
        call: Also call each of your reward functions, and your judge's, once on a made-up rollout.
    """
    from .. import api

    result = api.check(config, overrides, call=call)
    print(json.dumps(result, indent=2) if as_json else display.describe_check(result))


def convert(*source: str, out: str | None = None) -> None:
    """Turn a TRL or a verl job into a config, and list what could not be carried over.

    Args:
        source: TRL's settings as a YAML or JSON file, or verl's shell script, or verl's KEY=VALUE arguments.
        out: The file to write. By default the config is printed.
    """
    from ...grpo_stages.core.log import log
    from .. import api

    result = api.convert(source[0] if len(source) == 1 else shlex.join(source), out)
    print(f"Wrote {out}. Try `grpo-flow check {out} --call`.\n" if out else result.config, end="")
    for line in result.not_carried:
        log.warning("Not carried over: %s.", line)
    if result.without_effect:
        log.info("Left out, as they do not change what is learnt: %s.", ", ".join(result.without_effect))


def grade(file: str, /) -> None:
    """Check answers, and print each row again with `correct`.

    Args:
        file: A JSONL file whose rows have `gold` and `completion`.
    """
    from ...grpo_stages.operations.grading import grade_lines

    for line in grade_lines(Path(file)):
        print(line)


def schema() -> None:
    """Print the config's JSON Schema."""
    from ...grpo_stages.config.schema import json_schema

    print(json.dumps(json_schema(), indent=2))


COMMANDS: list[Callable[..., int | None]] = [
    *(train, advance, status, export, rerun, fork, audit, trace),
    *(report, prune, serve, schedule, check, convert, grade, schema),
]
LABEL_COMMANDS: dict[str, Callable[..., None]] = {"export": export_labels, "import": import_labels}
