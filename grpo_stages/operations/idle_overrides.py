"""Warning of an override that changes no stage which the command runs."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache

from ...storage import Address, UserError
from ..config import Config, ConfigHistory
from ..config.fields import FreeOnResume
from ..config.loading import key_of
from ..config.lookup import marks_along
from ..core.log import log
from ..execution.job import Job, training, walk
from ..plan import STAGES_BY_NAME
from .changes import changed_settings
from .phases import is_new_reward_model


def _stages(config: Config, start: Address) -> dict[Address, object]:
    """Return the settings of each stage from `start` to the end of the next round."""
    jobs: list[Job] = []
    walk(training(ConfigHistory.constant(config), start.round + 1), jobs.append)
    settings = cache(lambda name: (STAGES_BY_NAME[name].settings(config), config.seed))
    lag = config.overlap.lag  # It is in no stage's settings, but decides which policy samples.
    return {
        job.address: (
            settings(job.stage.name),
            job.stage.name == "sample" and min(lag, (job.address.step or 1) - 1),
        )
        for job in jobs
        if job.address.order >= start.order and not job.stage.is_due
    }


def _first_effect(without: Config, config: Config, start: Address) -> Address | None:
    old, new = _stages(without, start), _stages(config, start)
    pins_anew = without.data != config.data or is_new_reward_model(without, config)
    differing = (each for each in old | new if pins_anew or old.get(each) != new.get(each))
    return min(differing, key=lambda address: address.order, default=None)


def warn_of_idle_overrides(
    configured: Callable[[Sequence[str]], Config],
    overrides: Sequence[str],
    start: Address,
    end: Address,
    cure: str,
) -> None:
    """Warn of each override that changes no stage from `start` to `end`, and say where it would act.

    `configured` returns the config for some overrides, and `cure` says how to reach a later stage.
    """
    config = configured(overrides)
    for override in overrides:
        with suppress(UserError):  # Without this override, the others make no config.
            without = configured([each for each in overrides if each != override])
            if all(marks_along(key, FreeOnResume) for key in changed_settings(without, config)):
                continue
            if (effect := _first_effect(without, config, start)) is None:
                log.warning("%s changes no stage from %s on.", key_of(override), start)
            elif effect.order > end.order:
                log.warning(
                    "%s does not act here. It would first act at %s. %s", key_of(override), effect, cure
                )
