"""The `grpo-flow` command. Each subcommand imports what it needs, so `status` and `--help` are quick."""

import argparse
import io
import json
import logging
import os
import signal
import sys
from collections.abc import Callable, Sequence
from importlib.metadata import version
from pathlib import Path

from grpo_flow.flows.display import NoticeHandler, console, describe_check, print_status, printable
from grpo_flow.storage import GrpoFlowError, read_status


def _train(arguments: argparse.Namespace) -> None:
    from grpo_flow.flows.api import train

    print_status(train(arguments.config, arguments.run, arguments.set, direct=arguments.direct))


def _advance(arguments: argparse.Namespace) -> None:
    from grpo_flow.flows.api import advance

    print_status(advance(arguments.run, arguments.rounds, arguments.set, direct=arguments.direct))


def _status(arguments: argparse.Namespace) -> None:
    status = read_status(arguments.run)
    if arguments.json:
        print(status.model_dump_json(indent=2))
    else:
        print_status(status)


def _export(arguments: argparse.Namespace) -> None:
    from grpo_flow.flows.api import export

    print(f"Exported the weights of {export(arguments.run, arguments.out, arguments.at)} to {arguments.out}")


def _check(arguments: argparse.Namespace) -> None:
    from grpo_flow.flows.api import check

    report = check(arguments.config, arguments.set)
    print(json.dumps(report, indent=2) if arguments.json else describe_check(report))


def _grade(arguments: argparse.Namespace) -> None:
    from grpo_flow.grpo_stages.rewards.grading import grade_lines

    for line in grade_lines(Path(arguments.file)):
        print(line)


def _schema(_: argparse.Namespace) -> None:
    from grpo_flow.grpo_stages.config_schema import json_schema

    print(json.dumps(json_schema(), indent=2))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="grpo-flow", description="Iterative GRPO as a resumable Prefect flow.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=version("grpo-flow"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(function: Callable[[argparse.Namespace], None], help: str) -> argparse.ArgumentParser:
        subparser = commands.add_parser(
            function.__name__[1:], help=help, description=help, allow_abbrev=False
        )
        subparser.set_defaults(function=function)
        return subparser

    train = command(_train, "start a run, or resume it")
    advance = command(_advance, "train more rounds, with the run's own settings")
    status = command(_status, "show how far a run has got")
    export = command(_export, "write the policy as a Hugging Face model folder")
    check = command(_check, "read a config and its data, and train nothing")
    grade = command(_grade, "check answers: add `correct` to each row of `gold` and `completion`")
    command(_schema, "print the config's JSON Schema")

    for subparser in (train, check):
        subparser.add_argument(
            "config", metavar="CONFIG", help="a YAML file, or tiny, quickstart, gsm8k, deepseekmath"
        )
    for subparser in (train, check, advance):
        subparser.add_argument(
            "--set",
            nargs="+",
            action="extend",
            default=[],
            metavar="KEY=VALUE",
            help="override a setting, in YAML",
        )
    for subparser in (advance, status, export):
        subparser.add_argument("run", metavar="RUN", help="the run folder")
    train.add_argument("--run", metavar="DIR", help="the run folder (default: runs/ and the config's name)")
    advance.add_argument("--rounds", type=int, metavar="N", help="how many (default: those still planned)")
    for subparser in (train, advance):
        subparser.add_argument("--direct", action="store_true", help="run without Prefect")
    for subparser in (status, check):
        subparser.add_argument("--json", action="store_true", help="print JSON")
    export.add_argument("out", metavar="OUT", help="a new folder")
    export.add_argument("--at", metavar="ADDRESS", help="the weights after this stage (default: the newest)")
    grade.add_argument("file", metavar="FILE", help="a JSONL file")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    # Prefect would print every task between the bars, and a traceback for each of our own errors.
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(
            errors="backslashreplace"
        )  # A prompt may have what the terminal's encoding lacks.
    log = logging.getLogger("grpo_flow")
    log.handlers, log.propagate = [NoticeHandler()], False
    log.setLevel(logging.INFO)
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        arguments.function(arguments)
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
    return 0


if __name__ == "__main__":
    sys.exit(main())
