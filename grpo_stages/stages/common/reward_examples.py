"""The rows of the reward model's `examples` table, from labelled rollouts or from preference pairs."""

import random
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ....storage import Row, UserError
from ...algorithms.label_pairs import pairs_across_the_middle, pairs_by_grade
from ...core.rollouts import Rollouts


class Reply(NamedTuple):
    """One side of an example."""

    rollout_id: str | None  # None for a reply that came in one of the config's pairs.
    text: str
    correct: bool | None


def example(reply: Reply, rejected: Reply | None = None) -> Row:
    """Return the columns of an example that has one reply, or a better and a worse one."""
    return {
        "rollout_id": reply.rollout_id,
        "completion": reply.text,
        "correct": True if rejected else reply.correct,
        "target": float(bool(rejected or reply.correct)),
        "rejected_rollout_id": rejected.rollout_id if rejected else None,
        "rejected_completion": rejected.text if rejected else None,
    }


def group_examples(group: Rollouts, loss: str, targets: str, generator: random.Random) -> list[Row]:
    """Make examples of a group's distinct labelled rollouts, one by one or in (better, worse) pairs."""
    rows = zip(map(Reply, group.rollout_id, group.completion, group.correct), group.label, strict=True)
    distinct = {(reply.text, label): reply for reply, label in rows if label is not None}
    replies, labels = list(distinct.values()), [label for _, label in distinct]
    if loss == "pairwise":
        pairs = pairs_by_grade(labels, generator) if targets == "grades" else pairs_across_the_middle(labels)
        examples = [example(replies[better], replies[worse]) for better, worse in pairs]
    elif targets == "verdicts":
        examples = list(map(example, replies))
    elif outside := [label for label in labels if not 0 <= label <= 1]:
        raise UserError(
            f"The judge gave the grade {outside[0]:g} in {group.group_id[0]}, and the pointwise loss learns "
            "grades from 0 to 1. Scale the grades, or fork here with reward_model.targets=verdicts."
        )
    else:
        examples = [example(reply) | {"target": label} for reply, label in zip(replies, labels, strict=True)]
    prompt = {"prompt_id": group.prompt_id[0], "prompt": group.prompt[0], "is_chat": group.is_chat[0]}
    return [prompt | each for each in examples]


def given_examples(pairs: Iterable[Row], loss: str) -> Iterator[Row]:
    """Make examples of preference pairs. For the pointwise loss, the chosen reply counts as right."""
    for pair in pairs:
        chosen, rejected = Reply(None, pair["chosen"], True), Reply(None, pair["rejected"], False)
        sides = [(chosen, None), (rejected, None)] if loss == "pointwise" else [(chosen, rejected)]
        yield from (pair | example(*side) for side in sides)
