"""The replay mechanism: historical examples mixed into the reward model's training data."""

import random
from collections.abc import Sequence
from itertools import zip_longest
from typing import Literal, TypeVar

Item = TypeVar("Item")


def replay_count(fresh: int, history: int, fraction: float, of: Literal["mix", "history"]) -> int:
    """How many old examples make `fraction` of the mix, or of the history. No fresh examples, no mix."""
    wanted = fresh * fraction / (1 - fraction) if of == "mix" else history * fraction
    return min(round(wanted), history) if fresh else 0


def draw_evenly(rounds: Sequence[Sequence[Item]], count: int, generator: random.Random) -> list[Item]:
    """Take from the rounds in turn, without replacement. The rest make up for a round that runs out."""
    decks = [generator.sample(examples, len(examples))[:count] for examples in rounds]
    generator.shuffle(decks)  # Or the earliest rounds would always get the remainder.
    return [example for turn in zip_longest(*decks) for example in turn if example is not None][:count]
