"""Replay, which mixes examples from earlier rounds into the reward model's training data."""

import random
from collections.abc import Sequence
from itertools import zip_longest
from typing import Literal, TypeVar

Item = TypeVar("Item")


def replay_count(fresh: int, history: int, fraction: float, of: Literal["mix", "history"]) -> int:
    """Return how many old examples make up `fraction` of the mix, or of the history.

    `fresh` and `history` are the numbers of new and old examples. Without new ones, nothing is replayed.
    """
    wanted = fresh * fraction / (1 - fraction) if of == "mix" else history * fraction
    return min(round(wanted), history) if fresh else 0


def draw_evenly(rounds: Sequence[Sequence[Item]], count: int, generator: random.Random) -> list[Item]:
    """Draw `count` examples from the rounds in turn, without replacement.

    If a round runs out, the other rounds give more.
    """
    decks = [generator.sample(examples, len(examples))[:count] for examples in rounds]
    generator.shuffle(decks)  # Otherwise the earliest rounds would always get the remainder.
    return [example for turn in zip_longest(*decks) for example in turn if example is not None][:count]
