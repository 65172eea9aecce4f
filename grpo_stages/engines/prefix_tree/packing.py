"""Micro-batches as prefix trees, in which each distinct prefix is one node and is computed once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    """Return the length of the two sequences' longest common prefix."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))


@dataclass
class PrefixTree:
    """Token sequences stored so that a prefix which they share appears once.

    Nodes are in depth-first order, so the subtree of node i is the nodes from i up to, but not including,
    `ends[i]`.
    """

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
    """Pack the sequences into trees of at most `token_budget` nodes. A longer one gets a tree of its own."""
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
