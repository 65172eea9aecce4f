"""Changing a run's settings or its data from its next round on."""

from collections.abc import Sequence

from ...storage import Event, RunFolder, UserError
from ...storage.altering import supersede
from ...storage.record import Phase, phase_fields
from ..config import Config, stored_config
from ..config.fields import NotSteered, SettledAt
from ..config.inline import store_functions
from ..config.loading import key_of, phase_config
from ..config.lookup import marks_along
from ..core.log import log
from .changes import Changes, changed_settings, lasting_changes, with_changes
from .phases import has_new_prompts, next_open_round, next_phase, phase_of, start_of
from .starting import resettled, settled, with_late_decay


def names_data(overrides: Sequence[str]) -> bool:
    """Say whether an override names a source of prompts, whose file may then have changed."""
    return any(key_of(override).partition(".")[0] == "data" for override in overrides)


def obstacle_to_steering(key: str) -> str | None:
    """Return why `advance` cannot change a setting, with the cure, or None if it can."""
    for once in marks_along(key, SettledAt):
        return f"{key} acts once, at {once.address}. To change it, fork there."
    for fixed in marks_along(key, NotSteered):
        return f"{key} cannot change within a run. {fixed.cure}"
    return None


def record_phases(folder: RunFolder, phases: Sequence[Phase], *events: Event) -> None:
    """Store a run's phases, and any functions that they were given as Python objects."""
    store_functions(folder, phases[-1])
    folder.amend_record(*events, **phase_fields(phases))


def take_at_once(folder: RunFolder, config: Config, changes: Changes) -> None:
    """Make `config` the run's newest, if all its `changes` are of the kind that needs no new phase."""
    if changes:
        *earlier, last = folder.record().phases
        phases = [*with_changes(earlier, changes), phase_of(config, last.first_round, last.renews)]
        record_phases(folder, phases, Event(kind="settings_changed", details=changes))


def _first_round(folder: RunFolder, is_correction: bool) -> int:
    """Return the round from which a change acts.

    If the run failed under new settings before it trained with them, a correction replaces those settings.
    """
    record, first = folder.record(), next_open_round(folder)
    is_own = not folder.inherits(start_of(record.first_round))
    has_trained = any(each.round >= record.first_round for each in folder.addresses("update"))
    is_redone = is_correction and record.outcome == "failed" and is_own and not has_trained
    return record.first_round if is_redone and record.first_round else first


def steer(folder: RunFolder, overrides: Sequence[str], new_prompts: bool, last_round: int) -> int | None:
    """Apply the overrides to a locked run. Return the round from which they act, or None if that is now.

    With `new_prompts`, the run also takes up what has changed in its data. It is planned up to `last_round`.
    """
    old = stored_config(folder)
    config = stored_config(folder, overrides)
    refused = lasting_changes(folder, old, config)
    first = _first_round(folder, bool(refused))
    config = with_late_decay(config, old, folder.record().steps_in(first - 1), last_round + 1 - first)
    config = settled(resettled(config, old), folder)
    changes, lasting = changed_settings(old, config), lasting_changes(folder, old, config)
    if obstacle := next(filter(None, map(obstacle_to_steering, refused)), None):
        raise UserError(obstacle)
    rereads = new_prompts or names_data(overrides)
    if not lasting and not (rereads and has_new_prompts(folder, config, first + 1)):
        if new_prompts:
            log.info("The data has no new prompts.")
        take_at_once(folder, config, changes)
        return None
    record = folder.record()
    at_once = {key: change for key, change in changes.items() if key not in lasting}
    kept = with_changes([phase for phase in record.phases if phase.first_round < first], at_once)
    rereads |= record.first_round == first and "prompts" in record.renews
    phase = next_phase(folder, first, phase_config(folder, kept[-1]), config, rereads)
    if (phases := [*kept, *filter(None, [phase])]) == record.phases:
        return None
    while begun := [each for each in folder.addresses() if each.round >= first]:
        supersede(folder, begun[0], "The round's settings were changed before it trained.")
    details = {"round": first, "changes": changes, "renews": phase.renews if phase else []}
    record_phases(folder, phases, Event(kind="steered", details=details))
    log.info("From round %d on, the run has new %s.", first, ", ".join(lasting) or "prompts")
    if lasting and record.outcome in ("failed", "waiting") and (done := folder.rounds_done()) < first - 1:
        log.warning(
            "Round %d has begun, so it keeps the settings under which it stopped. "
            "To change those, fork the run with --at round-%03d and these overrides.",
            *(first - 1, done),
        )
    return first
