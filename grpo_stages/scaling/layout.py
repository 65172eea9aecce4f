"""Which resources each worker gets. A slot is one device's worth: a GPU, or some cores."""

from typing import NamedTuple

from grpo_flow.grpo_stages.runtime import Runtime


class Layout(NamedTuple):
    bundles: list[int]  # The slots of each. A bundle lies on one node.
    ranks: list[int]  # The bundle of each rank.
    samplers: list[int]


def layout_of(runtime: Runtime) -> Layout:
    ranks, samplers, width = runtime.learner.processes, runtime.samplers, runtime.vllm.tensor_parallel_size
    if runtime.shares_devices:
        return Layout(
            [width] * (ranks // width), [rank // width for rank in range(ranks)], [*range(samplers)]
        )
    return Layout([1] * ranks + [width] * samplers, [*range(ranks)], [*range(ranks, ranks + samplers)])


def slots(runtime: Runtime) -> int:
    return sum(layout_of(runtime).bundles)
