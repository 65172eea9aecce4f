"""The `grpo-flow` command: its arguments, messages and exit codes."""

import argparse
import io
import logging
import os
import signal
import sys
from collections.abc import Callable, Sequence
from importlib.metadata import version

from ...storage import GrpoFlowError
from ..reporting.display import NoticeHandler, console, printable
from . import commands


def _add_schedule_arguments(schedule: argparse.ArgumentParser) -> None:
    schedule.add_argument("name", metavar="NAME", help="the run's name under the served runs folder")
    when = schedule.add_mutually_exclusive_group(required=True)
    when.add_argument("--cron", metavar="EXPRESSION", help='such as "0 2 * * *"')
    when.add_argument("--every", metavar="INTERVAL", help="such as 30m, 6h or 1d")
    when.add_argument("--remove", action="store_true", help="remove the run's schedule")
    schedule.add_argument("--timezone", metavar="ZONE", help="(default: UTC)")
    schedule.add_argument("--rounds", type=int, default=1, metavar="N", help="rounds a tick (default: 1)")
    schedule.add_argument("--max-rounds", type=int, metavar="N", help="stop once the run has this many")
    schedule.add_argument(
        "--patience", type=int, metavar="N", help="stop after this many with no new best held-out accuracy"
    )


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="grpo-flow", description="Iterative GRPO as a resumable Prefect flow.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=version("grpo-flow"))
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(function: Callable[[argparse.Namespace], int | None], help: str) -> argparse.ArgumentParser:
        subparser = subparsers.add_parser(function.__name__, help=help, description=help, allow_abbrev=False)
        subparser.set_defaults(function=function)
        return subparser

    train = command(commands.train, "start a run, or resume it")
    advance = command(commands.advance, "train more rounds, with the run's own settings")
    status = command(commands.status, "show how far a run has got")
    export = command(commands.export, "write the policy as a Hugging Face model folder")
    rerun = command(commands.rerun, "run one stage again, and show how its output differs")
    fork = command(commands.fork, "go on from any stage in a new run")
    audit = command(commands.audit, "check a run's hashes, schemas and lineage")
    trace = command(commands.trace, "show what made a rollout, and what it trained")
    report = command(commands.report, "write an HTML report on one run or several")
    prune = command(commands.prune, "delete the checkpoints that a replay gives back")
    serve = command(commands.serve, "start the Prefect UI, and run what it asks for")
    schedule = command(commands.schedule, "advance a served run on a schedule")
    check = command(commands.check, "read a config and its data, and train nothing")
    grade = command(commands.grade, "check answers: add `correct` to each row of `gold` and `completion`")
    command(commands.schema, "print the config's JSON Schema")

    for subparser in (train, check):
        subparser.add_argument(
            "config", metavar="CONFIG", help="a YAML file, or tiny, quickstart, gsm8k, deepseekmath"
        )
    for subparser in (advance, status, export, rerun, fork, audit, trace, prune):
        subparser.add_argument("run", metavar="RUN", help="the run folder")
    for subparser in (train, check, advance, rerun, fork):
        subparser.add_argument(
            "--set",
            nargs="+",
            action="extend",
            default=[],
            metavar="KEY=VALUE",
            help="override a setting, in YAML",
        )
    for subparser in (train, advance, rerun, fork):
        subparser.add_argument("--direct", action="store_true", help="run without Prefect")
    for subparser in (status, check, rerun, audit, trace):
        subparser.add_argument("--json", action="store_true", help="print JSON")
    for subparser in (rerun, fork):
        subparser.add_argument("--into", required=True, metavar="DIR", help="a new run folder")
    for subparser in (export, audit):
        subparser.add_argument("--processes", type=int, metavar="N", help="replay on this many ranks, on Ray")
    for subparser in (serve, schedule):
        subparser.add_argument("--port", type=int, metavar="N", help="the server's (default: 4200)")

    train.add_argument("--run", metavar="DIR", help="the run folder (default: runs/ and the config's name)")
    advance.add_argument("--rounds", type=int, metavar="N", help="how many (default: those still planned)")
    export.add_argument("out", metavar="OUT", help="a new folder")
    export.add_argument("--at", metavar="ADDRESS", help="the weights after this stage (default: the newest)")
    export.add_argument("--adapter", action="store_true", help="LoRA's adapter alone, not merged")
    export.add_argument("--trust-code", action="store_true", help="let a replay run the run's own loss")
    rerun.add_argument("address", metavar="ADDRESS", help="such as round-001/step-0002/score")
    fork.add_argument("--at", required=True, metavar="ADDRESS", help="the first stage to run again")
    audit.add_argument("--recompute", action="store_true", help="also redo scores, advantages and updates")
    audit.add_argument(
        "--trust-code", action="store_true", help="with --recompute, also run the run's own functions"
    )
    trace.add_argument("rollout", metavar="ROLLOUT_ID", help="such as round-001/step-0002/sample:g0.3")
    report.add_argument("runs", nargs="+", metavar="RUN", help="run folders")
    report.add_argument("--out", default="report.html", metavar="FILE", help="(default: report.html)")
    prune.add_argument("--inexact", action="store_true", help="also those that it only comes close to")
    prune.add_argument("--dry-run", action="store_true", help="only say what would go")
    serve.add_argument("--runs", metavar="DIR", help="where runs are kept (default: runs)")
    serve.add_argument("--host", help="(default: 127.0.0.1; others need PREFECT_SERVER_API_AUTH_STRING)")
    serve.add_argument("--limit", type=int, default=4, metavar="N", help="flow runs at a time (default: 4)")
    _add_schedule_arguments(schedule)
    grade.add_argument("file", metavar="FILE", help="a JSONL file")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    # Prefect would print every task between the bars, and a traceback for each of our own errors.
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A prompt may have what the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    log = logging.getLogger("grpo_flow")
    log.handlers, log.propagate = [NoticeHandler()], False
    log.setLevel(logging.INFO)
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return arguments.function(arguments) or 0
    except GrpoFlowError as error:
        console.print(printable(f"Error: {error}"))
        return error.exit_code
    except BrokenPipeError:  # As in `grpo-flow grade FILE | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        console.print("Interrupted. Nothing committed is lost: run the same command again to resume.")
        return 130
    finally:
        signal.signal(signal.SIGTERM, previous)
