"""When a schedule should stop advancing a run."""

from ...storage import RunFolder, UserError, rounds_done


def reason_to_stop(folder: RunFolder, max_rounds: int | None, patience: int | None) -> str | None:
    """Return a sentence that says why the run should stop, or None if it should continue.

    It should stop after `max_rounds` rounds, or after `patience` rounds without a new best held-out accuracy.
    None turns a limit off.
    """
    done = rounds_done(folder)
    if max_rounds is not None and done >= max_rounds:
        return f"The run has reached its limit of {max_rounds} rounds."
    if patience is None:
        return None
    at_ends = (each for each in folder.artifacts("evaluate") if each.address.step is None)
    accuracies = {each.address.round: each.summary["accuracy"] for each in at_ends}
    if not folder.record().config["evaluation"]["max_prompts"] or set(accuracies.values()) == {None}:
        raise UserError(
            f"{folder.path} measures no held-out accuracy, which patience goes by. Limit the rounds instead."
        )
    accuracies = {round: accuracy for round, accuracy in accuracies.items() if accuracy is not None}
    best = max(accuracies, key=accuracies.__getitem__, default=done)  # The earliest of equals.
    if done - best >= patience:
        return f"Held-out accuracy has not risen above {accuracies[best]:.1%} since round {best}."
    return None
