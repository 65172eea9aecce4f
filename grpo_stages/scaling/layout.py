"""Which resources each worker gets. A slot is one device's worth: a GPU, or some cores."""

from typing import NamedTuple

from ..config import Runtime


class Layout(NamedTuple):
    """The bundles of a run's Ray placement group, and the bundle in which each worker runs."""

    bundles: list[int]  # How many slots each bundle has. A bundle lies on one node.
    ranks: list[int]  # The bundle of each rank.
    samplers: list[int]  # The bundle of each sampler.


def layout_of(runtime: Runtime) -> Layout:
    """Place the ranks and the samplers: in the same bundles if they share devices, or else apart."""
    ranks, samplers, width = runtime.learner.processes, runtime.samplers, runtime.vllm.tensor_parallel_size
    if runtime.shares_devices:
        return Layout(
            [width] * (ranks // width), [rank // width for rank in range(ranks)], [*range(samplers)]
        )
    return Layout([1] * ranks + [width] * samplers, [*range(ranks)], [*range(ranks, ranks + samplers)])


def slots(runtime: Runtime) -> int:
    """Return how many slots the whole run needs."""
    return sum(layout_of(runtime).bundles)


class Member(NamedTuple):
    """A place in a group that broadcasts the weights. The sender has place 0."""

    group: int  # The rank that sends.
    place: int
    size: int
    shares_device: bool = False  # Whether a receiver is on the sender's device, which NCCL refuses.


def weight_routes(runtime: Runtime) -> tuple[dict[int, Member], list[list[Member]]]:
    """Return the ranks that send the weights, and for each sampler the place of each of its devices.

    Rank 0 sends to all samplers. But NCCL allows no two members on one GPU, so if there is a rank 1, it sends
    to the sampler that shares rank 0's device.
    """
    width = runtime.vllm.tensor_parallel_size
    count, is_alone = runtime.samplers * width, runtime.learner.processes == 1
    if runtime.shares_devices and not is_alone:
        receivers = [Member(1, 1, 2), *(Member(0, index, count) for index in range(1, count))]
    else:
        receivers = [Member(0, index + 1, count + 1, runtime.shares_devices) for index in range(count)]
    senders = {each.group: each._replace(place=0) for each in receivers}
    return senders, [receivers[start : start + width] for start in range(0, count, width)]
