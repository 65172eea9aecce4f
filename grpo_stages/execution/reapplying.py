"""Re-applying committed updates, which is how a policy is rebuilt from an earlier checkpoint."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from ...storage import Address, Artifact, Row, RunFolder
from ..config.runtime import EarlierRounds
from ..core.errors import NotReproducibleError
from ..core.log import log
from ..engines.protocols import Learner
from ..engines.sampling.sampler_check import DEFAULT_MAX_GAP
from ..rewards.functions.plugins import Plugin
from ..stages.update import Settings, optimise, read_batch

# How far a model's numbers may lie from the stored ones through rounding, relative to 1 + their size.
TOLERANCE = {"float32": 5e-3, "bfloat16": 0.5}


def _differences(stored: Row, now: Row, precision: str) -> Iterator[str]:
    """Describe each figure of one optimizer step that differs by more than rounding explains."""
    for key in ("logprob_gap", "loss", "kl", "grad_norm", "value_loss"):
        old, new = stored[key], now[key]
        if old is None or new is None or not (math.isfinite(old) or math.isfinite(new)):
            continue
        limit = TOLERANCE[precision] * (1 + abs(old))
        if key == "logprob_gap":  # The rebuilt policy must still be the one that sampled the batch.
            limit = min(limit, DEFAULT_MAX_GAP[precision])
        if not (math.isfinite(old) and abs(new - old) <= limit):
            yield f"{key} is {new:.4g}, and was {old:.4g}"


def _reapply(folder: RunFolder, learner: Learner, update: Artifact, precision: str) -> bool:
    """Re-apply an update with its own settings and micro-batches, and say whether it repeated bit for bit.

    It raises `NotReproducibleError` if the result differs by more than rounding in `precision` explains.
    """
    batch = read_batch(*(folder.input_of(update, name) for name in ("rollouts", "logprobs", "advantages")))
    settings, runtime = Settings.model_validate(update.manifest.settings), update.manifest.runtime
    budget, earlier = runtime["learner"]["token_budget"], EarlierRounds(**runtime.get("earlier", {}))
    steps = optimise(learner, batch, update.address, settings, budget, math.inf, earlier)
    if all(steps[-1][key] == update.summary[key] for key in ("weights_digest", "critic_digest")):
        return True
    # The figures below would not show every edit: a loss with its sign flipped has the same gradient norm.
    if settings.function and not settings.function.is_unchanged():
        raise NotReproducibleError(
            update.address,
            f"{settings.function.path} has changed since {update.address}, and now gives another update.",
        )
    coarser = max(precision, runtime["precision"], key=TOLERANCE.__getitem__)
    for stored, now in zip(update.rows("metrics"), steps, strict=True):
        if difference := next(_differences(stored, now, coarser), None):
            raise NotReproducibleError(
                update.address,
                f"Applying {update.address} again gives another result, beyond rounding: its {difference}. "
                f"It first ran on {runtime['hardware']}, with the library versions in its manifest.",
            )
    return False


@dataclass
class Reapplier:
    """Brings a learner from a checkpoint to a later policy, and notes whether that was exact."""

    folder: RunFolder
    check_code: Callable[[Plugin], None] = lambda _: None  # It raises if the user's own loss may not run.
    # It is given the first and the last update that repeated only up to rounding.
    on_inexact: Callable[[Address, Address], None] = lambda *_: None
    is_inexact: bool = False  # The newest rebuilt policy equals the recorded one only up to rounding.

    def apply(self, learner: Learner, start: Artifact, updates: Sequence[Artifact], precision: str) -> None:
        """Re-apply the updates that followed `start`, in order."""
        if updates:
            log.info("Applying %d stored update(s) again, from %s.", len(updates), start.address)
        self.is_inexact, inexact = False, []
        for update in updates:
            if function := update.manifest.settings["function"]:
                self.check_code(Plugin.model_validate(function))
            if not _reapply(self.folder, learner, update, precision):
                inexact.append(update.address)
        if inexact:
            self.is_inexact = True
            log.warning(
                "From %s on, the updates repeat here only up to rounding, as is usual on a GPU or on other "
                "hardware. Those weights are used, and no finished work is done again.",
                inexact[0],
            )
            self.on_inexact(inexact[0], inexact[-1])
