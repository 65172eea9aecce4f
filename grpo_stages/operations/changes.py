"""Sorting changed settings into those that a run takes at once, and those that change what it computes."""

from collections.abc import Sequence
from contextlib import suppress
from copy import deepcopy
from pathlib import Path
from typing import Any

from ...storage import PINNED_MODELS, RunFolder, flatten
from ...storage.manifest import setting_differences
from ...storage.record import Phase
from ..config import Config, Function
from ..config.fields import FreeOnResume
from ..config.lookup import marks_along
from ..data.local_files import contents_digest, is_at_hand
from ..rewards.functions.function_source import functions_of

Changes = dict[str, tuple[Any, Any]]


def changed_settings(old: Config, new: Config) -> Changes:
    """Return the old and the new value of each setting that differs, by its dotted key."""
    return dict(setting_differences(old.model_dump(mode="json"), new.model_dump(mode="json")))


def _pinned_digests(folder: RunFolder) -> dict[str, str]:
    """Return the hash of each file or folder that the run has copied, by its key in the newest config."""
    record, model = folder.record(), folder.find(PINNED_MODELS)
    own = model.summary["local_sources"] if model else {}
    digests = {key: digest for key, digest in own.items() if key == "model.name"}
    for stage, pinned in (("scoring_models", model), ("prompts", None)):
        pinned = folder.newest(stage) or pinned
        if pinned and not (stage in record.renews and pinned.address.round < record.first_round):
            digests |= pinned.summary["local_sources"]
    return digests


def changed_files(folder: RunFolder, config: Config, prefix: str = "") -> dict[str, str]:
    """Return the config's files and folders that no longer hold what the run copied, by their keys."""
    values = dict(flatten(config.model_dump(mode="json")))
    return {
        key: path
        for key, digest in _pinned_digests(folder).items()
        if key.startswith(prefix)
        and is_at_hand(path := values.get(key) or "")
        and contents_digest(path) != digest
    }


def lasting_changes(folder: RunFolder, old: Config, new: Config) -> Changes:
    """Return the changes that are not a free setting, a corrected function or a moved file."""
    changes = changed_settings(old, new)
    lasting = {key: change for key, change in changes.items() if not marks_along(key, FreeOnResume)}
    # A function may be corrected, in its own file or in another one, if it keeps its name.
    before = functions_of(old)
    for key, function in functions_of(new).items():
        if key in before and before[key].lasting_name == function.lasting_name:
            lasting.pop(f"{key}.path", None)
    for index, paths in enumerate(zip(old.after_round, new.after_round, strict=False)):
        if len({Function(path=path).lasting_name for path in paths}) == 1:
            lasting.pop(f"after_round.{index}", None)
    # A file or folder is identified by its contents. It may be moved or deleted, as the run has its own copy.
    for key, digest in _pinned_digests(folder).items():
        if key in lasting and (path := lasting[key][1]):
            is_gone = lasting[key][0] == str(Path(path).absolute())  # Its bare name now reads as a hub id.
            if is_gone or (is_at_hand(path) and contents_digest(path) == digest):
                del lasting[key]
    return lasting


def with_changes(phases: Sequence[Phase], changes: Changes) -> list[Phase]:
    """Make these changes in every phase that has their old values."""
    changed = deepcopy(list(phases))
    for phase in changed:
        for key, (old, new) in changes.items():
            *parents, last = key.split(".")
            with suppress(LookupError, TypeError, AttributeError):  # That phase has no such setting.
                section: Any = phase.config
                for part in parents:
                    section = section[int(part) if isinstance(section, list) else part]
                if isinstance(section, list):
                    section[int(last)] = new if section[int(last)] == old else section[int(last)]
                elif last not in section or section[last] == old:
                    section[last] = new
    return changed
