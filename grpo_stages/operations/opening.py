"""Opening a run for writing: create it, resume it with the same settings, or advance it."""

import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ...storage import PINNED_MODELS, PINNED_PROMPTS, Address, RunFolder, RunRecord, UserError
from ...storage.record import phase_fields
from ..config import Config, stored_config
from ..config.inline import store_functions
from ..config.loading import key_of, phase_config
from ..core.log import log
from ..data.local_files import contents_digest
from ..execution.job import Plan
from .changes import changed_files, changed_settings, lasting_changes
from .idle_overrides import warn_of_idle_overrides
from .phases import next_open_round, phase_of, start_of
from .starting import settled
from .steering import obstacle_to_steering, steer, take_at_once


class OpenRun(NamedTuple):
    """A run that is locked and ready to train, with its newest config."""

    folder: RunFolder
    config: Config
    rounds: int  # The round at whose end to stop.
    plan: Plan | None = None  # What to run, if not the training.


def sets_rounds(overrides: Sequence[str]) -> bool:
    """Say whether an override gives the number of rounds, which then replaces the run's plan."""
    return "rounds" in map(key_of, overrides)


def _refusal(folder: RunFolder, refused: dict[str, str], files: dict[str, str]) -> UserError:
    lines, run = "".join(f"\n  {key}: {text}" for key, text in refused.items()), shlex.quote(str(folder))
    cure = f"To go on with the run's own settings, use `grpo-flow advance {run}`."
    if any(key.startswith("reward_model.pairs") for key in refused):
        cure += f" To add preference pairs, use `grpo-flow labels import {run} FILE`."
    elif not any(map(obstacle_to_steering, refused)):
        flag = "--new-prompts" if refused.keys() <= files.keys() else "--set KEY=VALUE"
        cure += f" With {flag}, that makes the change from the next round on."
    return UserError(f"{folder} has other settings:{lines}\n{cure} Another --run folder starts afresh.")


def resume_with(folder: RunFolder, config: Config) -> None:
    """Make `config` the run's config, and record what changed. Refuse a change that a resume may not make."""
    folder.check_lineage()
    stored, files = stored_config(folder), changed_files(folder, config)
    lasting = lasting_changes(folder, stored, config)
    refused = {key: f"{old!r} in the run, {new!r} now" for key, (old, new) in lasting.items()}
    if refused := refused | {
        key: f"{path} does not hold what the run began with" for key, path in files.items()
    }:
        raise _refusal(folder, refused, files)
    take_at_once(folder, config, changed_settings(stored, config))


def _notice_changed_files(folder: RunFolder, config: Config, new_prompts: bool) -> None:
    """Say how to take up a data file, or a file of preference pairs, that has changed since it was copied."""
    for path in (
        ()
        if new_prompts or "prompts" in _pending(folder)
        else changed_files(folder, config, "data.").values()
    ):
        log.info("%s has changed. The run keeps its own copy, unless you add --new-prompts.", path)
    imported = [
        event.details["sha256"] for event in folder.record().events if event.kind == "labels_imported"
    ]
    for path in changed_files(folder, config, "reward_model.pairs").values():
        if contents_digest(path) not in imported:
            log.warning(
                "%s has changed since the run copied it. To add its new pairs, run "
                "`grpo-flow labels import %s %s`.",
                *(path, folder, path),
            )


def _pending(folder: RunFolder) -> Sequence[str]:
    record = folder.record()
    return record.renews if record.first_round >= next_open_round(folder) else ()


def _set_target(folder: RunFolder, rounds: int) -> None:
    """Record how many rounds the run should reach. A rerun that is trained further becomes a fork."""
    record = folder.record()
    if record.advancing and record.advancing[1] > rounds:
        folder.amend_record(advancing=None)
    if record.outcome != "finished" or rounds != record.rounds or record.is_rerun:
        folder.amend_record(rounds=rounds, outcome=None, error=None, is_rerun=False)


def _at_least_begun(folder: RunFolder, rounds: int) -> int:
    """Return the target for a run that should have this many rounds. A round that has begun is completed."""
    if (begun := next_open_round(folder) - 1) > rounds:
        log.info(
            "The run has already begun round %d, so it ends there, and not after round %d.", begun, rounds
        )
    return max(rounds, begun)


def _refuse_evaluation(folder: RunFolder) -> None:
    if folder.exists() and folder.record().is_evaluation:
        raise UserError(f"{folder} holds an evaluation, which `grpo-flow evaluate` resumes. Give a run.")


def _has_no_work(folder: RunFolder) -> bool:
    """Until its prompts are pinned a run has done no work, so a corrected config replaces the old one."""
    return not folder.inheritance and set(folder.addresses()) <= {PINNED_MODELS}


def _start(folder: RunFolder, config: Config) -> None:
    for address in folder.addresses():
        folder.remove(address)
    folder.write_record(RunRecord(**phase_fields([phase := phase_of(config)]), rounds=config.rounds))
    store_functions(folder, phase)


@contextmanager
def open_to_train(run: str | Path, config: Config, replans: bool = False) -> Iterator[OpenRun]:
    """Create the run, or resume it with this config, and hold its lock during the `with` block.

    Rounds that `advance` added stay planned, unless the config's `rounds` have changed or `replans` is set.
    """
    folder = RunFolder(run)
    with folder.locked():
        _refuse_evaluation(folder)
        config = settled(config, folder)
        if _has_no_work(folder):
            _start(folder, config)
        record = folder.record()
        resume_with(folder, config)
        if replans or config.rounds != record.config["rounds"] or config.rounds >= record.rounds:
            rounds = _at_least_begun(folder, config.rounds)
        elif (rounds := record.rounds) > folder.rounds_done():
            log.info("`advance` has planned %d rounds. To stop sooner, set `rounds`.", rounds)
        _set_target(folder, rounds)
        yield OpenRun(folder, config, rounds)


def _rounds_to_reach(
    folder: RunFolder, config: Config, more_rounds: int | None, replans: bool
) -> tuple[int, int]:
    """Return the round at which this `advance` stops, and the one at which the run's plan then ends."""
    record = folder.record()
    planned = _at_least_begun(folder, config.rounds) if replans else record.rounds
    if more_rounds is None:
        return (planned if replans else max(planned, config.rounds),) * 2
    if record.advancing and record.advancing[0] == more_rounds:
        return record.advancing[1], planned  # The same command again resumes, and adds nothing.
    if record.advancing and record.advancing[1] == planned:  # This command replaces the interrupted one.
        planned = max(config.rounds, next_open_round(folder) - 1)
    folder.amend_record(advancing=(more_rounds, rounds := folder.rounds_done() + more_rounds))
    return rounds, planned


@contextmanager
def open_to_advance(
    run: str | Path,
    more_rounds: int | None,
    overrides: Sequence[str] = (),
    max_rounds: int | None = None,
    new_prompts: bool = False,
) -> Iterator[OpenRun]:
    """Lock an existing run to train `more_rounds` more rounds, with its stored settings and any overrides.

    If `more_rounds` is None, the run finishes the rounds that are planned. It stops after round `max_rounds`
    at the latest. With `new_prompts`, it reads its data again.
    """
    folder = RunFolder(run)
    folder.record()  # This fails if there is no run. It comes first, as the lock would create the folder.
    _refuse_evaluation(folder)
    if more_rounds is not None and more_rounds < 1:
        raise UserError(f"Cannot advance by {more_rounds} rounds. Give 1 or more.")
    with folder.locked():
        folder.check_lineage()
        before, first = folder.record(), None
        if overrides and _has_no_work(folder):
            _start(folder, settled(stored_config(folder, overrides), folder))
        elif (overrides or new_prompts) and folder.locate(PINNED_PROMPTS):
            target = stored_config(folder, overrides).rounds if sets_rounds(overrides) else before.rounds
            last = folder.rounds_done() + more_rounds if more_rounds else target
            first = steer(folder, overrides, new_prompts, max_rounds or last)
        elif overrides:
            resume_with(folder, settled(stored_config(folder, overrides), folder))
        config = stored_config(folder)
        _notice_changed_files(folder, config, new_prompts)
        rounds, planned = _rounds_to_reach(folder, config, more_rounds, sets_rounds(overrides))
        rounds = rounds if max_rounds is None else min(rounds, max_rounds)
        _set_target(folder, max(rounds, planned))
        if first is not None:
            end, cure = Address(rounds, None, "after_round"), "It is recorded, and acts once you add rounds."
            warn_of_idle_overrides(
                partial(phase_config, folder, before), overrides, start_of(first), end, cure
            )
        yield OpenRun(folder, config, rounds)
