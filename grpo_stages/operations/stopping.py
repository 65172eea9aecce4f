"""When a schedule should stop advancing a run."""

from ...storage import RunFolder, UserError
from ...storage.best_round import best_round


def reason_to_stop(folder: RunFolder, max_rounds: int | None, patience: int | None) -> str | None:
    """Return a sentence that says why the run should stop, or None if it should continue.

    It should stop after `max_rounds` rounds, or after `patience` rounds without a new best held-out score.
    None turns a limit off.
    """
    done = folder.rounds_done()
    if max_rounds is not None and done >= max_rounds:
        return f"The run has reached its limit of {max_rounds} rounds."
    if patience is None:
        return None
    best, newest = best_round(folder), folder.newest("evaluate")
    lacks_score = best is None and newest is not None and "fixed_reward" in newest.summary
    if not folder.record().config["evaluation"]["max_prompts"] or lacks_score:
        raise UserError(
            f"{folder} measures no held-out accuracy or reward, so `patience` cannot tell when to stop. "
            "Limit the rounds instead."
        )
    if best and done - best.round >= patience:
        return f"Held-out {best.measure} has not risen above {best.shown} since round {best.round}."
    return None
