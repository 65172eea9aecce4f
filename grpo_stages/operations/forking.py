"""Opening a fork, which is a run that reads every stage before some address from its parent.

A rerun is a fork that runs only one stage.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from ...storage import Artifact, Comparison, Event, RunFolder, RunRecord, UserError
from ...storage.address import Address
from ...storage.best_round import named_round
from ...storage.comparison import compare
from ...storage.detaching import detach
from ...storage.labelling import Waiting
from ...storage.record import phase_fields
from ..config import ConfigHistory, stored_config
from ..config.inline import restore_functions, store_functions
from ..config.loading import phase_config
from ..core.log import log
from ..execution.job import Job, StopWalk, training, walk
from ..rewards.functions.function_source import functions_of, source_id
from .changes import changed_settings
from .fork_settings import ForkSettings, fork_settings, phase_as_run
from .idle_overrides import warn_of_idle_overrides
from .opening import OpenRun, resume_with, sets_rounds
from .phases import start_of


def _check_reachable(parent: RunFolder, at: Address, configs: ConfigHistory, rounds: int) -> None:
    """Check that `at` is in the fork's plan, and that the parent has every required stage before it."""
    reached = []

    def visit(job: Job) -> Artifact | None:
        if job.address.order >= at.order:
            reached.append(job.address)  # With a lag, the plan asks for later steps first.
            if job.address == at or job.address.round > at.round:
                raise StopWalk
            return None
        if (artifact := parent.find(job.address)) is None and not job.is_optional:
            raise UserError(
                f"{parent} has no {job.address}, which comes before {at}. Fork there, or earlier."
            )
        return artifact

    walk(training(configs, rounds), visit)
    if at not in reached and at != start_of(at.round):
        cure = f"It ends with round {rounds}: raise `rounds`."
        if reached:
            cure = f"The next stage there is {min(reached, key=lambda address: address.order)}."
        raise UserError(f"With these settings the run has no stage {at}. {cure}")


def _resume(folder: RunFolder, parent: RunFolder, fork: ForkSettings, is_rerun: bool) -> None:
    record = folder.record()
    is_child = record.parent and record.parent.created_at == parent.record().created_at
    if not (record.parent and is_child and record.parent.at == str(fork.at)) or record.is_rerun != is_rerun:
        raise UserError(f"{folder} holds another run. Give a new folder.")
    if is_rerun:
        functions = functions_of(fork.config).items()
        sources = {key: source_id(function) for key, function in functions if key in record.functions}
        if fork.config != stored_config(folder) or sources != record.functions:
            raise UserError(f"{folder} holds a rerun with other settings or code. Give a new folder.")
    resume_with(folder, fork.config)
    if record.outcome != "finished":
        folder.amend_record(outcome=None, error=None)


def _give_notice(parent: RunFolder, fork: ForkSettings, overrides: Sequence[str], rounds: int | None) -> None:
    """Say what the fork leaves behind, and which overrides it will not use. A rerun has no `rounds`."""
    later = [
        phase.first_round for phase in parent.record().phases if phase.first_round > fork.base.first_round
    ]
    if later and rounds is not None:
        log.info("The fork does not take the changes that %s made from round %d on.", parent, later[0])
    end, cure = fork.at, "Rerun that stage, or use `fork`."
    if rounds is not None:
        end, cure = Address(rounds, None, "after_round"), "Raise `rounds`, or advance the fork."
        if fork.at.position > (rounds, fork.config.steps_per_round):
            log.info(
                "The fork has no step left to train. To add rounds, use `grpo-flow advance` with --rounds."
            )
    warn_of_idle_overrides(partial(phase_config, parent, fork.base), overrides, fork.at, end, cure)


@contextmanager
def open_fork(
    run: str | Path, address: str, into: str | Path, overrides: Sequence[str] = (), *, is_rerun: bool = False
) -> Iterator[OpenRun]:
    """Start a fork in the folder `into`, or resume it. The parent is only read, and may be training.

    A fork's `address` may also name a round, after whose end the fork begins.
    """
    parent, folder = RunFolder(run), RunFolder(into)
    record, round = parent.record(), named_round(parent, address)
    if round is not None and is_rerun:
        raise UserError(f"A rerun needs one stage, such as round-{round:03d}/evaluate. `fork` takes a round.")
    if folder.path.resolve().is_relative_to(parent.path.resolve()):
        raise UserError(f"{folder} is inside the run itself, which is never changed. Give a new folder.")
    at = Address.parse(address) if round is None else start_of(round + 1)
    parent.check_lineage(before=at)
    restore_functions(parent)
    base = phase_as_run(parent, at) if is_rerun else record.phase_of(at.round if round is None else round)
    fork = fork_settings(parent, at, base, overrides, is_rerun)
    rounds = fork.config.rounds if sets_rounds(overrides) else record.rounds
    rounds = max(rounds, round or 0)
    _check_reachable(parent, fork.at, ConfigHistory.of(parent, fork.phases), max(rounds, fork.at.round - 1))
    with folder.locked():
        # A fork that has done no work yet, for example after an error, is replaced by the new command's.
        is_blank = folder.inheritance is not None and all(map(folder.inherits, folder.addresses()))
        known = folder.record() if folder.exists() else None
        is_same = known and known.phases == fork.phases and known.parent and known.parent.at == str(fork.at)
        if known and (not is_blank or (known.parent and known.parent.is_copied)):
            _resume(folder, parent, fork, is_rerun)
            if rounds > known.rounds:
                folder.amend_record(rounds=rounds, outcome=None)
        else:
            if not is_same:
                _give_notice(parent, fork, overrides, None if is_rerun else rounds)
            changes = changed_settings(phase_config(parent, base), fork.config)
            events = [Event(kind="settings_changed", details=changes)] if changes else []
            origin, fields = parent.as_parent_of(folder, fork.at), phase_fields(fork.phases)
            folder.write_record(
                RunRecord(**fields, rounds=rounds, parent=origin, is_rerun=is_rerun, events=events)
            )
            store_functions(folder, fork.phases[-1])
        if folder.bucket and not parent.bucket and not is_rerun:  # Other machines cannot read this disk.
            detach(folder)
        yield OpenRun(folder, fork.config, folder.record().rounds)


def compare_with_parent(folder: RunFolder) -> Comparison:
    """Compare a fork's first stage with the same stage of its parent."""
    assert folder.inheritance is not None
    parent, at, _ = folder.inheritance
    if waiting := Waiting.of(folder):
        raise UserError(waiting.describe(folder))
    return compare(parent.require(at), folder.require(at))
