"""The `grpo-flow` command: its arguments, messages and exit codes."""

import io
import logging
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from importlib.metadata import version

from cyclopts import App, CycloptsError, Parameter

from ...storage import GrpoFlowError, UserError
from ..reporting.display import NoticeHandler, console, printable
from . import commands


def _one_setting_per_flag(words: Sequence[str]) -> Iterator[str]:
    """Spell `--set a=1 b=2` as `--set a=1 --set b=2`.

    cyclopts can take several values after a flag, but would then also take `tiny` in `--set=a=1 tiny`.
    """
    flag = previous = ""
    for word in words:
        flag = word if word.startswith("-") else flag
        yield from ("--set", word) if flag == "--set" and flag not in (word, previous) else (word,)
        previous = word


def command_line() -> App:
    """Return the parser of every command."""
    app = App(
        name="grpo-flow",
        help="Train a language model with iterative GRPO. To try it, run `grpo-flow train tiny`.",
        help_format="plaintext",
        version=version("grpo-flow"),
        default_parameter=Parameter(negative=(), allow_repeating=True, show_default=False),
    )
    for place, function in enumerate(commands.COMMANDS):
        app.command(function, sort_key=place)
    labels = App(name="labels", help="Exchange labels with people.", sort_key=len(commands.COMMANDS))
    for name, function in commands.LABEL_COMMANDS.items():
        labels.command(function, name=name)
    app.command(labels)
    return app


def _run(argv: Sequence[str] | None) -> int:
    if not (words := [*_one_setting_per_flag(sys.argv[1:] if argv is None else argv)]):
        raise UserError("Give a command, such as `train`. See `grpo-flow --help`.")
    try:
        command, arguments, _ = command_line().parse_args(words, print_error=False, exit_on_error=False)
    except CycloptsError as error:
        raise UserError(f"{error} See `grpo-flow --help`.") from error
    return command(*arguments.args, **arguments.kwargs) or 0


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit code. A mistake is printed as one message."""
    # Prefect would print every task between the bars, and a traceback for each of our own errors.
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A prompt may have characters that the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    log = logging.getLogger("grpo_flow")
    log.handlers, log.propagate = [NoticeHandler()], False
    log.setLevel(logging.INFO)
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return _run(argv)
    except GrpoFlowError as error:
        console.print(printable(f"Error: {error}"))
        return error.exit_code
    except BrokenPipeError:  # The reader has closed the pipe, as in `grpo-flow grade FILE | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        console.print("Interrupted. Nothing committed is lost: run the same command again to resume.")
        return 130
    finally:
        signal.signal(signal.SIGTERM, previous)
