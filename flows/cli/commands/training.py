"""The commands that train a run, or change what it stores."""

from ...reporting import display
from ...reporting.display import printable
from ...reporting.status import print_status
from ..arguments import AsJson, ConfigName, Direct, Into, NewPrompts, Number, Overrides, Port, Run


def train(
    config: ConfigName, /, *, run: str | None = None, overrides: Overrides = (), direct: Direct = False
) -> None:
    """Start a run, or resume it.

    Args:
        run: The run folder. The default is runs/ and the config's name.
    """
    from ... import api

    print_status(api.train(config, run, overrides, direct=direct))


def advance(
    run: Run,
    /,
    *,
    rounds: Number = None,
    overrides: Overrides = (),
    new_prompts: NewPrompts = False,
    direct: Direct = False,
) -> None:
    """Train more rounds. Settings that --set changes act from the next round on.

    Args:
        rounds: How many rounds to add. The default is to finish those that are planned.
    """
    from ... import api

    print_status(api.advance(run, rounds, overrides, direct=direct, new_prompts=new_prompts))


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
    from ... import api

    comparison = api.rerun(run, address, into, overrides, direct=direct)
    print(comparison.model_dump_json(indent=2) if as_json else display.describe_comparison(comparison))


def fork(run: Run, /, *, at: str, into: Into, overrides: Overrides = (), direct: Direct = False) -> None:
    """Continue a run from any of its stages, as a new run.

    Args:
        at: The first stage to run again, or the round to go on from: round-002, best or last.
    """
    from ... import api

    print_status(api.fork(run, at, into, overrides, direct=direct))


def detach(run: Run, /) -> None:
    """Copy into a fork what it reads from its parent, so that the parent may be deleted."""
    from ....storage import detaching

    print(printable(f"Copied {detaching.detach(run) / 1e6:,.1f} MB. {run} no longer needs its parent."))


def prune(
    run: Run,
    /,
    *,
    keep_best: bool = False,
    reward_models: bool = False,
    inexact: bool = False,
    dry_run: bool = False,
) -> None:
    """Delete the checkpoints that can be rebuilt from the stored updates.

    Args:
        keep_best: Keep the checkpoint and the reward model of the best round.
        reward_models: Also delete the old reward models, which nothing rebuilds.
        inexact: Also delete the checkpoints that can be rebuilt only up to rounding.
        dry_run: Only say what would be deleted.
    """
    from ....storage import pruning

    result = pruning.prune(
        run, inexact=inexact, dry_run=dry_run, keep_best=keep_best, reward_models=reward_models
    )
    print(display.describe_pruning(result, dry_run))


def export_labels(run: Run, file: str, /, *, count: Number = None) -> None:
    """Write a sheet of rollouts for people to label.

    Args:
        file: A new .xlsx, .csv or .jsonl file.
        count: The most rollouts to write. The default is all that the run waits on, or else 100 recent ones.
    """
    from ....grpo_stages.operations.labels import exporting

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
    from ... import api

    print(display.describe_import(api.import_labels(run, file, wait=wait, port=port), run))
