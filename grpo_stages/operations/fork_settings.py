"""The settings of a fork: its parent's up to the fork, with overrides that can still take effect there."""

from collections.abc import Sequence
from typing import NamedTuple

from ...storage import PINNED_MODELS, PINNED_PROMPTS, Address, RunFolder, UserError
from ...storage.record import Phase
from ..config import Config, stored_config
from ..config.fields import AtRoundStart, SettledAt
from ..config.loading import phase_config
from ..config.lookup import marks_along
from ..stages import model
from .changes import changed_settings
from .phases import is_new_reward_model, next_phase, phase_of, require_room, start_of
from .starting import resettled, settled, with_late_decay
from .steering import names_data


class ForkSettings(NamedTuple):
    """Where a fork begins, and with which configs."""

    at: Address
    base: Phase  # The parent's phase to which the overrides are applied.
    config: Config
    phases: list[Phase]


def _too_late(what: str, at: Address, earlier: Address | str) -> UserError:
    return UserError(f"{what} takes effect before {at}. To change it, fork at {earlier}.")


def _missed_in_round(at: Address, old: Config, new: Config) -> tuple[str, Address] | None:
    """Return a change that should have been made earlier in the round of `at`, and the address for it."""
    first_step, changed = Address(at.round or 1, 1, "sample"), changed_settings(old, new)
    before, pins = model.settings(old), model.settings(new)
    is_new_model = is_new_reward_model(old, new) and (not old.reward_model or before.lora != pins.lora)
    drops_model = "reward_model" in before.models and "reward_model" not in pins.models and new.reward_model
    for what in [pin.setting for pin in pins.new_since(before).models.values()]:
        return what, start_of(at.round) if at.round else PINNED_MODELS
    if (is_new_model or drops_model) and (at.round or before.lora != pins.lora or drops_model):
        return "reward_model", start_of(at.round) if at.round else PINNED_MODELS
    for key in (key for key in changed if key.startswith(("data.", "reward_model.pairs"))):
        return key, start_of(at.round) if at.round else PINNED_PROMPTS
    if (old.labels is None) != (new.labels is None):
        # A run without a budget has no `label` stage, and begins to ask its judge at the next one.
        first = Address(0, None, "label" if new.labels else "reward_data")
        return "`labels`", first if new.reward_model and not at.round else first_step._replace(stage="score")
    for key in (key for key in changed if marks_along(key, AtRoundStart)):
        return key, first_step
    if "steps_per_round" in changed and at.position > (at.round, new.steps_per_round) and at.round:
        return "steps_per_round", first_step
    return None


def _turned_off(at: Address, old: Config, new: Config) -> tuple[str, Address] | None:
    """Return a reset or a retraining that the fork turns off, and the address at which the round had it."""
    end = Address(at.round or 1, None, "checkpoint")
    if old.reward_model and old.reward_model.retrain and new.reward_model and not new.reward_model.retrain:
        return "reward_model.retrain", end._replace(step=old.reward_model.refresh_steps)
    if old.algorithm.resolved().reset_reference and not new.algorithm.resolved().reset_reference:
        by_default = f"=false, which is {new.algorithm.name}'s default," * (
            new.algorithm.reset_reference is None
        )
        return f"algorithm.reset_reference{by_default}", end
    return None


def phase_as_run(parent: RunFolder, at: Address) -> Phase:
    """Return the phase in which the stage at `at` ran. Free settings get the values that it had."""
    runtime = parent.require(at).manifest.runtime
    phase = parent.owner_of(at).record().phase_of(at.round)
    settings = phase.config
    settings |= {"learner": runtime["learner"]}
    settings["sampling"] |= {key: runtime[key] for key in ("engine", "vllm", "max_logprob_gap")}
    settings["sampling"] |= {
        "replicas": runtime.get("replicas"),
        "devices": runtime.get("sampler_devices", "auto"),
    }
    if "ray" in runtime:  # The threads must be as recorded, but the cluster's address may be out of date.
        settings["ray"] = runtime["ray"] | {"address": stored_config(parent).ray.address}
    return phase


def fork_settings(
    parent: RunFolder, at: Address, base: Phase, overrides: Sequence[str], is_rerun: bool
) -> ForkSettings:
    """Apply the overrides to the phase `base`. Raise a `UserError` if one has taken effect before `at`."""
    old = phase_config(parent, base)
    config, record = phase_config(parent, base, overrides), parent.record()
    if at == start_of(at.round):
        last = config.rounds if config.rounds != old.rounds else record.rounds
        config = with_late_decay(config, old, record.steps_in(at.round - 1), last + 1 - at.round)
    config = settled(resettled(config, old), parent, old)
    marks = [
        (mark.address, key) for key in changed_settings(old, config) for mark in marks_along(key, SettledAt)
    ]
    for address, key in sorted(marks, key=lambda pair: Address.parse(pair[0]).order):
        if Address.parse(address).order < at.order:
            raise _too_late(key, at, address)
    earlier = [phase for phase in record.phases if phase.first_round < at.round]
    for what, first in filter(None, [_missed_in_round(at, old, config), _turned_off(at, old, config)]):
        is_round_start = at == Address(at.round, 1, "sample") and not is_rerun
        if first.order < at.order and is_round_start:
            at = start_of(at.round)  # Only what the round pins comes before, and that is done again.
        elif first.order < at.order:
            raise _too_late(what, at, f"round-{at.round - 1:03d}" if first.step == 0 else first)
    own = base.renews if base.first_round == at.round else []
    if at == start_of(at.round) and not is_rerun:
        before = phase_config(parent, earlier[-1])
        phase = next_phase(parent, at.round, before, config, names_data(overrides) or "prompts" in own)
        return ForkSettings(at, base, config, [*earlier, *filter(None, [phase])])
    if at.order > PINNED_PROMPTS.order:
        require_room(parent, at.round, old, config)
    if earlier and base.first_round < at.round and config == phase_config(parent, earlier[-1]):
        return ForkSettings(at, base, config, earlier)
    return ForkSettings(at, base, config, [*earlier, phase_of(config, at.round, own)])
