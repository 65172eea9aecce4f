"""Choosing the rollouts that the judge is asked about. They come in sets from one group, so pairs exist."""

import random
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import zip_longest
from typing import NamedTuple

HASH_RANGE = 16**16


class Chosen(NamedTuple):
    """Some rollouts of one group, which are labelled together."""

    indices: list[int]
    is_random: bool
    questions: Sequence[str] = ()


def candidates(
    groups: Sequence[Sequence[int]], size: int, scores: Sequence[float] | None, generator: random.Random
) -> Iterator[Chosen]:
    """Yield sets of `size` rollouts: one from each group, in random order, before a second from any.

    With `scores`, a coin decides for each group whether its highest-scored rollouts come first.
    """
    decks = []
    for group in generator.sample(groups, len(groups)):
        deck, is_random = generator.sample(group, len(group)), scores is None or generator.random() < 0.5
        if scores is not None and not is_random:
            deck.sort(key=scores.__getitem__, reverse=True)
        decks.append([Chosen(deck[start : start + size], is_random) for start in range(0, len(deck), size)])
    return (chosen for turn in zip_longest(*decks) for chosen in turn if chosen)


def within_budget(
    sets: Iterator[Chosen],
    room: int,
    may_cut: bool,
    questions_of: Callable[[list[int]], Sequence[str]],
    known: Collection[str],
) -> Iterator[Chosen]:
    """Take sets until `room` new questions are used up. A question in `known` is free.

    A set that may not fit ends the choice, or with `may_cut` is cut down. Whether it is taken
    never depends on its texts, so that the random labels stay a fair sample.
    """
    new: set[str] = set()
    for chosen in sets:
        left = room - len(new)
        if left < (1 if may_cut else len(chosen.indices)):
            return
        indices = sorted(chosen.indices[:left])
        questions = questions_of(indices)
        new.update(question for question in questions if question not in known)
        yield Chosen(indices, chosen.is_random, questions)


def is_held_out(prompt_id: str, share: float) -> bool:
    """Say whether a prompt's labels only measure the reward model. Its id is a hash, so this never changes.

    It takes the lowest ids, since the highest are the first to be held out for evaluation.
    """
    return int(prompt_id, 16) < share * HASH_RANGE
