"""The settings that say where the models run, and how much memory they take."""

from typing import Annotated, Literal

from pydantic import Field

from ..fields import Count, CountOrZero, MayChange, Name, NotSteered, Positive, Section


class Learner(Section):
    """How the models are computed. See docs/guides/gpu.md."""

    processes: MayChange[Count] = 1
    """With more than 1, every model is sharded over that many devices, on Ray."""
    device: MayChange[Literal["auto", "cpu", "cuda"]] = "auto"
    """The device: `cpu`, `cuda`, or `auto` for a GPU if there is one."""
    precision: Annotated[Literal["auto", "float32", "bfloat16"], NotSteered("Change it in a fork.")] = "auto"
    """The precision of matrix products and frozen weights. `auto` is `bfloat16` on a GPU that has it, and
    otherwise `float32`. Weights that are trained are always float32."""
    token_budget: MayChange[Count] = 2048
    """The most tokens in one micro-batch. On a CPU, the torch sampler may cache eight times as many. Lower it
    to save memory, which changes results by rounding at most."""
    activation_checkpointing: MayChange[bool] = False
    """Whether each layer keeps only its input, and runs again in the backward pass. This saves memory and
    changes no result."""
    offload: MayChange[bool] = False
    """Whether the reference and AdamW's moments stay off the device until they are needed. On a GPU they
    wait in host memory. On a CPU they wait in a file under `TMPDIR`, which should be on a disk. With LoRA,
    only the moments move. This changes no result, and is refused on Ray."""
    deterministic: MayChange[bool] = False
    """Whether a GPU uses kernels whose results repeat. On a CPU they always do. See
    docs/guides/gpu.md#repeating-results."""
    matmul: MayChange[Literal["auto", "onednn", "plain"]] = "auto"
    """Whether a CPU's linear layers go through `onednn`, or are left `plain` to torch. `auto` takes oneDNN on
    AMD's processors. See docs/guides/speed.md#matrix-products-on-a-cpu."""
    batching: MayChange[Literal["auto", "tree", "padded"]] = "auto"
    """Whether a micro-batch is a prefix `tree` or `padded` rows. `auto` decides by how many tokens a tree
    would save."""


class Ray(Section):
    """The Ray cluster, for a run with several processes. See docs/guides/scaling.md."""

    address: MayChange[Name | None] = None
    """A cluster to join: `HOST:PORT` or `auto`. The default is `RAY_ADDRESS`. Without either, Ray starts on
    this machine."""
    cpus_per_worker: MayChange[Count] = 1
    """How many cores and threads go with each device."""
    retries: MayChange[CountOrZero] = 3
    """How many times a stage may lose its workers and start new ones."""
    wait_seconds: MayChange[Positive] = 600.0
    """How long the run waits for the cluster to have room."""
    stall_seconds: MayChange[Annotated[float, Field(ge=5)]] = 300.0
    """How long a worker may make no progress before it counts as lost."""
