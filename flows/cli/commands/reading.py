"""The commands that only read a run."""

from typing import Literal

from ....storage import UserError, open_run, read_status
from ...reporting import display
from ...reporting.display import printable
from ...reporting.status import print_status
from ..arguments import AsJson, Overrides, Processes, Repeated, Run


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
    push: str | None = None,
    public: bool = False,
) -> None:
    """Write the policy or the reward model as a Hugging Face model folder.

    Args:
        out: A new folder, on disk or in a bucket.
        model: Which model to write. The default is the policy.
        at: The stage or the round to take the weights after, such as best. The default is the newest.
        adapter: Write only the LoRA adapter, and do not merge it into the model.
        trust_code: Allow the run's own loss function to run, if the weights must be rebuilt.
        push: Also push the model to this repository on the Hugging Face hub, as owner/name.
        public: Make a new repository public. By default it is private.
    """
    from ... import api

    address = api.export(
        run,
        out,
        at,
        model=model,
        adapter=adapter,
        trust_code=trust_code,
        processes=processes,
        push=push,
        public=public,
    )
    print(
        printable(
            f"Exported the weights of {address} to {out}" + (f", and pushed them to {push}" if push else "")
        )
    )


def evaluate(
    model: str,
    other: str | None = None,
    /,
    *,
    data: str | None = None,
    at: Repeated = (),
    config: str | None = None,
    overrides: Overrides = (),
    into: str | None = None,
    as_json: AsJson = False,
) -> None:
    """Score a run's policy or any model, with intervals, or compare two. It trains nothing.

    Args:
        model: A run, a model's folder, or a hub id.
        other: A second one to compare it with.
        data: A file of prompts. The default is the run's own test sets.
        at: The policy to take from a run, such as round-002 or best. Give it twice to compare two.
        config: A config whose rewards, judge and sampling to use. The default is the first run's.
        into: A new folder that keeps the rollouts.
    """
    from ... import api
    from ...reporting.heldout import describe_evaluation

    result = api.evaluate(model, other, data=data, at=at, overrides=overrides, config=config, into=into)
    print(result.model_dump_json(indent=2) if as_json else describe_evaluation(result))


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
    from ... import api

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


def report(*runs: Run, out: str = "report.html", step: Repeated = (), phrase: Repeated = ()) -> None:
    """Write an HTML report on one run or several.

    Args:
        out: The file to write. The default is report.html.
        step: A step whose rollouts to include whole, as 17 or round-002/step-0005. Repeat it for more steps.
        phrase: A phrase to count in every rollout, and to plot by step. Repeat it for more phrases.
    """
    from ...reporting.report.page import write_report

    print(printable(f"Wrote {write_report(runs, out, step, phrase)}"))
