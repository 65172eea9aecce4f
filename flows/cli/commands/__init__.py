"""The subcommands. cyclopts reads their arguments from the signatures, and their help from the docstrings.

Each command imports what it needs when it runs, so that `status`, `audit` and `--help` answer at once.
"""

from collections.abc import Callable

from .reading import audit, evaluate, export, report, status, trace
from .setting_up import check, convert, grade, schedule, schema, serve
from .training import advance, detach, export_labels, fork, import_labels, prune, rerun, train

COMMANDS: list[Callable[..., int | None]] = [
    *(train, advance, status, evaluate, export, rerun, fork, detach, audit, trace),
    *(report, prune, serve, schedule, check, convert, grade, schema),
]
LABEL_COMMANDS: dict[str, Callable[..., None]] = {"export": export_labels, "import": import_labels}
