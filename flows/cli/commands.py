"""What each subcommand does. Each imports what it needs, so `status`, `audit` and `--help` are quick."""

import json
from argparse import Namespace
from pathlib import Path

from ...storage import UserError, open_run, read_status
from ..reporting import display
from ..reporting.display import describe_check, print_status, printable


def train(arguments: Namespace) -> None:
    from .. import api

    print_status(api.train(arguments.config, arguments.run, arguments.set, direct=arguments.direct))


def advance(arguments: Namespace) -> None:
    from .. import api

    print_status(api.advance(arguments.run, arguments.rounds, arguments.set, direct=arguments.direct))


def status(arguments: Namespace) -> None:
    status = read_status(arguments.run)
    if arguments.json:
        print(status.model_dump_json(indent=2))
    else:
        print_status(status)


def export(arguments: Namespace) -> None:
    from .. import api

    address = api.export(
        arguments.run,
        arguments.out,
        arguments.at,
        adapter=arguments.adapter,
        trust_code=arguments.trust_code,
        processes=arguments.processes,
    )
    print(f"Exported the weights of {address} to {arguments.out}")


def check(arguments: Namespace) -> None:
    from .. import api

    report = api.check(arguments.config, arguments.set)
    print(json.dumps(report, indent=2) if arguments.json else describe_check(report))


def grade(arguments: Namespace) -> None:
    from ...grpo_stages.operations.grading import grade_lines

    for line in grade_lines(Path(arguments.file)):
        print(line)


def schema(_: Namespace) -> None:
    from ...grpo_stages.config.schema import json_schema

    print(json.dumps(json_schema(), indent=2))


def rerun(arguments: Namespace) -> None:
    from .. import api

    comparison = api.rerun(
        arguments.run, arguments.address, arguments.into, arguments.set, direct=arguments.direct
    )
    print(comparison.model_dump_json(indent=2) if arguments.json else display.describe_comparison(comparison))


def fork(arguments: Namespace) -> None:
    from .. import api

    print_status(
        api.fork(arguments.run, arguments.at, arguments.into, arguments.set, direct=arguments.direct)
    )


def audit(arguments: Namespace) -> int:
    from .. import api

    if arguments.trust_code and not arguments.recompute:
        raise UserError("--trust-code acts only while recomputing. Add --recompute.")
    if arguments.processes is not None and not arguments.recompute:
        raise UserError("--processes acts only while recomputing. Add --recompute.")
    result = api.audit(
        arguments.run,
        recompute=arguments.recompute,
        trust_code=arguments.trust_code,
        processes=arguments.processes,
    )
    print(result.model_dump_json(indent=2) if arguments.json else display.describe_audit(result))
    return 0 if result.sound else 1


def trace(arguments: Namespace) -> None:
    result = open_run(arguments.run).trace(arguments.rollout)
    print(result.model_dump_json(indent=2) if arguments.json else display.describe_trace(result))


def prune(arguments: Namespace) -> None:
    from ...storage import pruning

    result = pruning.prune(arguments.run, inexact=arguments.inexact, dry_run=arguments.dry_run)
    print(display.describe_pruning(result, arguments.dry_run))


def report(arguments: Namespace) -> None:
    from ..reporting.report import write_report

    print(printable(f"Wrote {write_report(arguments.runs, arguments.out)}"))


def serve(arguments: Namespace) -> None:
    from . import serving

    try:
        serving.serve(arguments.runs, arguments.host, arguments.port, arguments.limit)
    except KeyboardInterrupt:
        print("Stopped. Retry resumes a run that was under way.")


def schedule(arguments: Namespace) -> None:
    from ..server import schedules

    limits = {key: getattr(arguments, key) for key in ("rounds", "max_rounds", "patience")}
    if too_low := [key for key, value in limits.items() if value is not None and value < 1]:
        raise UserError(f"--{too_low[0].replace('_', '-')} must be 1 or more.")
    when = None if arguments.remove else schedules.timing(arguments.cron, arguments.every, arguments.timezone)
    schedules.set_schedule(arguments.name, when, limits, arguments.port)
    print(printable(f"{'Removed' if arguments.remove else 'Set'} the schedule of {arguments.name}."))
