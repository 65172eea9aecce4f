"""What a model asks of the processes that hold it. Here there is one, and in `scaling` there are several."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from torch import Tensor

T = TypeVar("T")


def balance(costs: Sequence[int], count: int) -> list[list[int]]:
    """Indices for each of `count` workers. The costliest that is left goes to the least loaded."""
    shares: list[list[int]] = [[] for _ in range(count)]
    loads = [0] * count
    for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
        worker = loads.index(min(loads))
        shares[worker].append(index)
        loads[worker] += costs[index]
    return [sorted(share) for share in shares]


def balance_groups(prompts: Sequence[Sequence[int]], lengths: Sequence[int], count: int) -> list[list[int]]:
    """The outputs of one prompt stay together, so that it is computed once. A group costs its tokens."""
    members: dict[Hashable, list[int]] = {}
    for index, prompt in enumerate(prompts):
        members.setdefault(tuple(prompt), []).append(index)
    groups = list(members.values())
    costs = [len(prompts[group[0]]) + sum(lengths[index] for index in group) for group in groups]
    return [sorted(index for group in share for index in groups[group]) for share in balance(costs, count)]


def own_part(tensor: Any) -> Tensor:
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def whole(tensor: Any) -> Tensor:
    """For a sharded tensor, every rank must ask."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


class Ranks:
    """Every rank is given the whole batch, computes its share, and returns the whole result."""

    rank = 0
    count = 1
    is_sharded = False

    def in_step(self, items: Iterable[T], filler: Callable[[], T]) -> Iterator[T]:
        """This rank's micro-batches, and then fillers for as long as another rank has any."""
        return iter(items)

    def forward(self, function: Callable[[], Tensor]) -> Tensor:
        """Run a forward pass of the model."""
        return function()

    def total(self, result: Tensor) -> Tensor:
        """Ends a batch: the sum of the ranks' results, each of which is 0 outside its share."""
        return result

    def gather(self, value: T) -> list[T]:
        return [value]
