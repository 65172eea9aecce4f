"""How a model's work is divided among the processes (ranks) that hold it.

`Ranks` is the case of one process, and `scaling.sharding` has the case of several.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from torch import Tensor

T = TypeVar("T")


def balance(costs: Sequence[int], count: int) -> list[list[int]]:
    """Divide the indices of `costs` among `count` workers, so that their loads are about equal.

    The costliest item that is left always goes to the least loaded worker.
    """
    shares: list[list[int]] = [[] for _ in range(count)]
    loads = [0] * count
    for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
        worker = loads.index(min(loads))
        shares[worker].append(index)
        loads[worker] += costs[index]
    return [sorted(share) for share in shares]


def balance_groups(prompts: Sequence[Sequence[int]], lengths: Sequence[int], count: int) -> list[list[int]]:
    """Divide the indices of rollouts among `count` workers, so that they get about as many tokens each.

    The rollouts of one prompt stay together, so that the prompt is computed once.
    """
    members: dict[Hashable, list[int]] = {}
    for index, prompt in enumerate(prompts):
        members.setdefault(tuple(prompt), []).append(index)
    groups = list(members.values())
    costs = [len(prompts[group[0]]) + sum(lengths[index] for index in group) for group in groups]
    return [sorted(index for group in share for index in groups[group]) for share in balance(costs, count)]


def own_part(tensor: Any) -> Tensor:
    """Return this rank's shard of a sharded tensor, or a plain tensor as it is."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def whole(tensor: Any) -> Tensor:
    """Return the full tensor. If it is sharded, this gathers it, and every rank must make the call."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


class Ranks:
    """The operations that a model needs across its ranks, implemented here for a single process.

    Every rank is given the whole batch, computes its share, and returns the whole result.
    """

    rank = 0
    count = 1
    is_sharded = False

    def in_step(self, items: Iterable[T], filler: Callable[[], T]) -> Iterator[T]:
        """Yield this rank's micro-batches, and then fillers for as long as another rank has any left."""
        return iter(items)

    def forward(self, function: Callable[[], Tensor]) -> Tensor:
        """Run a forward pass of the model."""
        return function()

    def total(self, result: Tensor) -> Tensor:
        """End a batch, and return the sum of the ranks' results. Each is 0 outside its rank's share."""
        return result

    def gather(self, value: T) -> list[T]:
        """Return every rank's value, in rank order."""
        return [value]
