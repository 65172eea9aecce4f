"""Finding the labels of a step's rollouts in a run with a budget, where a later stage holds them."""

from .address import Address
from .artifact import Row
from .run_folder import RunFolder


def chosen_labels(folder: RunFolder, step: Address) -> dict[str, Row]:
    """Return the rows of the `label` stage that covers a step, by rollout id, if it has run."""
    number = step.step
    while number and folder.locate(Address(step.round, number, "sample")):
        if labels := folder.find(Address(step.round, number, "label")):
            return {row["rollout_id"]: row for row in labels.rows("labels")}
        number += 1
    return {}
