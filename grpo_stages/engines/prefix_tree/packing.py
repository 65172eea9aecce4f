"""Micro-batches as prefix trees, in which each distinct prefix is one node and is computed once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))


@dataclass
class PrefixTree:
    """Nodes stand in depth-first order, so a node's descendants are the nodes from it to its `end`."""

    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    ends: list[int] = field(default_factory=list)
    paths: dict[int, list[int]] = field(default_factory=dict)  # Index of a sequence -> node of each token.

    def add(self, index: int, sequence: Sequence[int], shared: int) -> None:
        """Add a sequence whose first `shared` tokens are those of the sequence added last."""
        start, stop = len(self.tokens), len(self.tokens) + len(sequence) - shared
        path = [*next(reversed(self.paths.values()), [])[:shared], *range(start, stop)]
        self.tokens += sequence[shared:]
        self.positions += range(shared, len(sequence))
        self.ends += [stop] * (stop - start)
        for node in path[:shared]:
            self.ends[node] = stop
        self.paths[index] = path


def pack_trees(sequences: Sequence[Sequence[int]], token_budget: int) -> Iterator[PrefixTree]:
    """Trees of at most `token_budget` nodes. A longer sequence gets a tree of its own."""
    tree = PrefixTree()
    previous: Sequence[int] = ()
    for index in sorted(range(len(sequences)), key=lambda index: list(sequences[index])):
        sequence = sequences[index]
        shared = shared_length(previous, sequence)
        if tree.paths and len(tree.tokens) + len(sequence) - shared > token_budget:
            yield tree
            tree, shared = PrefixTree(), 0
        tree.add(index, sequence, shared)
        previous = sequence
    if tree.paths:
        yield tree
