"""Opening a run for writing: create it, or check that the settings let it resume."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from ...storage import (
    PINNED_MODELS,
    PINNED_PROMPTS,
    Event,
    RunFolder,
    RunRecord,
    UserError,
    flatten,
    rounds_done,
)
from ..config import Config, stored_config
from ..config.fields import FreeOnResume
from ..config.lookup import marks_along
from ..core.log import log
from ..data.local_files import contents_digest
from ..data.readers.shards import data_files, is_pattern
from ..execution.job import last_stage_of_round
from ..rewards.functions.function_source import functions_of
from .starting import settled

Changes = dict[str, tuple[Any, Any]]


class OpenRun(NamedTuple):
    """A run that is locked and ready to train, with the config to train it with."""

    folder: RunFolder
    config: Config
    rounds: int  # The round at whose end to stop.


def changed_settings(old: Config, new: Config) -> Changes:
    """Return the old and the new value of each setting that differs, by its dotted key."""
    return dict(_differences(old.model_dump(mode="json"), new.model_dump(mode="json"), ""))


def _differences(old: Any, new: Any, key: str) -> Iterator[tuple[str, tuple[Any, Any]]]:
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        old, new = dict(enumerate(old)), dict(enumerate(new))
    if isinstance(old, dict) and isinstance(new, dict):
        for name in old | new:
            yield from _differences(old.get(name), new.get(name), f"{key}.{name}".lstrip("."))
    elif old != new:
        yield key, (old, new)


def _check_resumable(folder: RunFolder, stored: Config, config: Config, changes: Changes) -> None:
    fixed = {key: change for key, change in changes.items() if not marks_along(key, FreeOnResume)}
    refused = {key: f"{old!r} in the run, {new!r} now" for key, (old, new) in fixed.items()}
    # A function may be corrected, in its own file or in another one, if it keeps its name.
    before = functions_of(stored)
    for key, function in functions_of(config).items():
        if key in before and before[key].function_name == function.function_name:
            refused.pop(f"{key}.path", None)
    # A file or folder is identified by its contents. It may be moved or deleted, as the run has its own copy.
    for artifact in [*folder.artifacts("model"), *folder.artifacts("prompts")]:
        for key, pinned in artifact.summary["local_sources"].items():
            path = Path(dict(flatten(config.model_dump(mode="json"))).get(key) or "")
            if key in changes and changes[key][0] == str(path.absolute()):
                refused.pop(key, None)  # The folder is gone, so its bare name now reads as a hub id.
            elif path.is_absolute() and (path.exists() or (is_pattern(path) and data_files(path))):
                refused.pop(key, None)
                if contents_digest(path) != pinned:
                    refused[key] = f"{path} does not hold what the run began with"
    if refused:
        lines = "".join(f"\n  {key}: {difference}" for key, difference in refused.items())
        if any(key.startswith("reward_model.pairs") for key in refused):
            lines += (
                f"\nTo add preference pairs to this run, use `grpo-flow labels import {folder.path} FILE`."
            )
        raise UserError(
            f"{folder.path} was started with other settings:{lines}\n"
            "Give another --run folder to start afresh, or go on with the run's own settings by "
            f"`grpo-flow advance {folder.path}`."
        )


def _notice_new_pairs(folder: RunFolder, config: Config) -> None:
    """Warn if the file of preference pairs has changed since the run copied it, and was not imported."""
    pairs, prompts = config.reward_model and config.reward_model.pairs, folder.find(PINNED_PROMPTS)
    if prompts and pairs and pairs.path and Path(pairs.path).exists():
        known = [
            event.details["sha256"] for event in folder.record().events if event.kind == "labels_imported"
        ]
        if contents_digest(Path(pairs.path)) not in (*known, *prompts.summary["local_sources"].values()):
            log.warning(
                "%s has changed since the run copied it. To add its new pairs, run "
                "`grpo-flow labels import %s %s`.",
                pairs.path,
                folder.path,
                pairs.path,
            )


def new_record(config: Config, rounds: int, **fields: Any) -> RunRecord:
    """Make the record of a run that has not begun."""
    last_stage = last_stage_of_round(config).name
    return RunRecord(
        config=config.model_dump(mode="json"), rounds=rounds, round_ends_with=last_stage, **fields
    )


def _set_target(folder: RunFolder, rounds: int) -> None:
    """Record how many rounds the run should reach. A rerun that is trained further becomes a fork."""
    record = folder.record()
    if record.outcome != "finished" or rounds != record.rounds or record.is_rerun:
        folder.amend_record(rounds=rounds, outcome=None, error=None, is_rerun=False)


def adopt(folder: RunFolder, config: Config) -> None:
    """Make `config` the run's config, and record what changed. Refuse a change that a resume may not make."""
    folder.check_lineage()
    stored, settings = stored_config(folder), config.model_dump(mode="json")
    changes = changed_settings(stored, config)
    _check_resumable(folder, stored, config, changes)
    if changes:
        folder.amend_record(Event(kind="settings_changed", details=changes), config=settings)


@contextmanager
def open_to_train(run: str | Path, config: Config) -> Iterator[OpenRun]:
    """Create the run, or resume it with this config, and hold its lock during the `with` block."""
    folder = RunFolder(run)
    with folder.locked():
        config = settled(config, folder)
        # Until its prompts are pinned a run has done no work, so a corrected config replaces the old one.
        if not folder.inheritance and set(folder.addresses()) <= {PINNED_MODELS}:
            for address in folder.addresses():
                folder.remove(address)
            folder.write_record(new_record(config, config.rounds))
        record = folder.record()
        adopt(folder, config)
        # A round that has begun is completed, and rounds that `advance` added stay planned.
        begun = max((address.round for address in folder.addresses()), default=0)
        rounds = max(config.rounds, begun, record.rounds if record.rounds > record.config["rounds"] else 0)
        _set_target(folder, rounds)
        yield OpenRun(folder, config, rounds)


@contextmanager
def open_to_advance(
    run: str | Path, more_rounds: int | None, overrides: Sequence[str] = (), max_rounds: int | None = None
) -> Iterator[OpenRun]:
    """Lock an existing run to train `more_rounds` more rounds, with its stored settings and any overrides.

    If `more_rounds` is None, the run finishes the rounds that are planned. It stops after round `max_rounds`
    at the latest.
    """
    folder = RunFolder(run)
    folder.record()  # This fails if there is no run. It comes first, as the lock would create the folder.
    if more_rounds is not None and more_rounds < 1:
        raise UserError(f"Cannot advance by {more_rounds} rounds. Give 1 or more.")
    with folder.locked():
        config = stored_config(folder, overrides)
        if overrides:
            config = settled(config, folder)
            adopt(folder, config)
        else:
            folder.check_lineage()
            _notice_new_pairs(folder, config)
        record = folder.record()
        if more_rounds is None:
            rounds = max(record.rounds, config.rounds)
        elif record.advancing and record.advancing[0] == more_rounds:
            rounds = record.advancing[1]  # The same command again resumes, and adds nothing.
        else:
            rounds = rounds_done(folder) + more_rounds
            folder.amend_record(advancing=(more_rounds, rounds))
        rounds = rounds if max_rounds is None else min(rounds, max_rounds)
        _set_target(folder, max(rounds, record.rounds))
        yield OpenRun(folder, config, rounds)
