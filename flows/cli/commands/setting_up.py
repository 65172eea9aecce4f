"""The commands that prepare a job, or the server that runs it."""

import json
import shlex
from pathlib import Path
from typing import Annotated

from ....storage import UserError
from ...reporting import display
from ...reporting.display import printable
from ..arguments import (
    WHOLE,
    AsJson,
    ConfigName,
    NewPrompts,
    Number,
    Overrides,
    Port,
)


def serve(
    *, runs: str | None = None, host: str | None = None, port: Port = None, limit: Annotated[int, WHOLE] = 4
) -> None:
    """Start the Prefect UI, and run the flows that its forms and schedules start.

    Args:
        runs: The folder or bucket in which runs are kept. The default is runs.
        host: The address to listen on. Any but a loopback address needs PREFECT_SERVER_API_AUTH_STRING.
        limit: The most flow runs at a time.
    """
    from .. import serving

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
    new_prompts: NewPrompts = False,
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
        patience: Stop after this many rounds with no new best held-out score.
    """
    if (cron is not None) + (every is not None) + remove != 1:
        raise UserError("Give exactly one of --cron, --every and --remove.")
    from ...server import schedules

    limits = {"rounds": rounds, "max_rounds": max_rounds, "patience": patience}
    if too_low := [key for key, value in limits.items() if value is not None and value < 1]:
        raise UserError(f"--{too_low[0].replace('_', '-')} must be 1 or more.")
    schedules.set_schedule(
        name,
        None if remove else schedules.timing(cron, every, timezone),
        limits | {"new_prompts": new_prompts or None},
        port,
    )
    print(printable(f"{'Removed' if remove else 'Set'} the schedule of {name}."))


def check(
    config: ConfigName, /, *, overrides: Overrides = (), call: bool = False, as_json: AsJson = False
) -> None:
    """Check a config and its data, and estimate what the run will need. It trains nothing.

    Args:
        call: Also call each of your reward functions, and your judge's, once on a made-up rollout.
    """
    from ... import api

    result = api.check(config, overrides, call=call)
    print(json.dumps(result, indent=2) if as_json else display.describe_check(result))


def convert(*source: str, out: str | None = None) -> None:
    """Turn a TRL or a verl job into a config, and list what could not be carried over.

    Args:
        source: TRL's settings as a YAML or JSON file, or verl's shell script, or verl's KEY=VALUE arguments.
        out: The file to write. By default the config is printed.
    """
    from ....grpo_stages.core.log import log
    from ... import api

    result = api.convert(source[0] if len(source) == 1 else shlex.join(source), out)
    print(f"Wrote {out}. Try `grpo-flow check {out} --call`.\n" if out else result.config, end="")
    for line in result.not_carried:
        log.warning("Not carried over: %s.", line)
    if result.without_effect:
        log.info("Left out, as they do not change what is learnt: %s.", ", ".join(result.without_effect))


def grade(file: str, /) -> None:
    """Run the answer checker on a file, and print each row again with `correct`.

    Args:
        file: A JSONL file whose rows have `gold` and `completion`.
    """
    from ....grpo_stages.operations.grading import grade_lines

    for line in grade_lines(Path(file)):
        print(line)


def schema() -> None:
    """Print the config's JSON Schema."""
    from ....grpo_stages.config.schema import json_schema

    print(json.dumps(json_schema(), indent=2))
