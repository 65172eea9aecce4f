"""Hosts, which build and hold a run's models.

`LocalHost` holds them in the training process, and `scaling.ray_host.RayHost` holds them in Ray's actors.
"""

import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self, TypeVar

from .cpu.allocator import keep_freed_memory
from .devices.compute import Compute
from .models.causal_model import CausalModel
from .models.loading import ModelSource
from .options import HostOptions
from .protocols import Learner, MakeCritic, Reference, Sampler, ScoringModel
from .sampling.engine_choice import engine_for
from .sampling.torch_sampler import TorchSampler
from .sampling.vllm_sampler import VllmSampler
from .specs import PolicySpec, RewardModelSpec
from .training.learner import TorchLearner


class SamplerSpec(NamedTuple):
    """What a sampler with weights of its own starts from."""

    engine: str
    source: ModelSource | None  # None without Ray, where the sampler loads no weights from files.
    config_folder: Path
    max_tokens: int


class Policy(Reference, Protocol):
    """A causal model that a host holds: the policy, a frozen copy of it, or the critic."""

    @property
    def obstacle_to_trees(self) -> str | None:
        """Why the model cannot take prefix trees, or None if it can."""

    def weights_digest(self) -> str:
        """Compute a digest that identifies the current weights."""

    def take_weights_of(self, other: Self) -> None:
        """Copy the trainable weights of `other` into this model."""

    def offload(self) -> None:
        """Keep the weights off the device between batches. The model must not be trained afterwards."""


P = TypeVar("P", bound=Policy)


class Host(Protocol[P]):
    """The place where a run's models and samplers are built and held."""

    def describe(self) -> dict[str, Any]:
        """Describe the hardware and the settings on which the exact bits of a result depend."""

    def choose_engine(self) -> tuple[str, str]:
        """Return the sampling engine, "torch" or "vllm", and the reason for that choice."""

    def policy(self, spec: PolicySpec, beside: P | None) -> P:
        """Build a causal model. With LoRA, it may share its frozen base with the model `beside`."""

    def learner(self, model: P, stored_optimizer: Path | None, make_critic: MakeCritic) -> Learner:
        """Give the model an optimizer, whose state is loaded from `stored_optimizer` if that is given."""

    def reward_model(self, spec: RewardModelSpec) -> ScoringModel:
        """Build a reward model or a frozen classifier."""

    def sampler(self, model: P, spec: Callable[[], SamplerSpec]) -> Sampler:
        """Return a sampler whose next sync takes the weights of `model`.

        `spec` is called only if a new sampler must be made.
        """

    def make_room(self) -> None:
        """Free the GPU memory of a sampler that shares the learner's device, until its next sync."""

    def close(self) -> None:
        """Stop the sampler and any workers."""


class LocalHost:
    """The `Host` that holds every model in the training process, on one device."""

    def __init__(self, options: HostOptions) -> None:
        self._options = options
        self._compute = compute = Compute.choose(options.learner)
        self._torch_samplers: weakref.WeakKeyDictionary[CausalModel, Sampler] = weakref.WeakKeyDictionary()
        self._vllm: VllmSampler | None = None
        if compute.device.type == "cpu":
            keep_freed_memory()

    def describe(self) -> dict[str, Any]:
        """Describe the device and its settings. `ranks` is None, because nothing is sharded."""
        return self._compute.describe() | {"ranks": None}

    def choose_engine(self) -> tuple[str, str]:
        """Return the engine for a sampler that runs in the learner's process, and the reason."""
        return engine_for(self._options, self._compute.device.type, shares_process=True)

    def policy(self, spec: PolicySpec, beside: CausalModel | None) -> CausalModel:
        """Build a causal model. With LoRA, it shares its frozen base with the model `beside`."""
        return spec.build(self._compute, beside)

    def learner(self, model: CausalModel, stored_optimizer: Path | None, make_critic: MakeCritic) -> Learner:
        """Give the model an AdamW, whose state is loaded from `stored_optimizer` if that is given."""
        return TorchLearner(model, stored_optimizer, make_critic)

    def reward_model(self, spec: RewardModelSpec) -> ScoringModel:
        """Build a reward model or a frozen classifier on this process's device."""
        return spec.build(self._compute)

    def sampler(self, model: CausalModel, spec: Callable[[], SamplerSpec]) -> Sampler:
        """Return the model's own torch sampler, or the one vLLM engine that serves all models."""
        self._sampled = weakref.proxy(model)  # A sampler must not keep a dropped model in memory.
        if model in self._torch_samplers:
            return self._torch_samplers[model]
        if self._vllm is not None:
            return self._vllm
        engine, _, config_folder, max_tokens = spec()
        if engine == "torch":
            self._torch_samplers[model] = TorchSampler(self._sampled, self._options.learner.token_budget)
            return self._torch_samplers[model]
        self._vllm = VllmSampler(
            config_folder,
            lambda: self._sampled.named_weights(),
            max_tokens,
            self._compute,
            self._options.vllm,
        )
        return self._vllm

    def make_room(self) -> None:
        """Put vLLM to sleep, if it shares the GPU. The torch sampler holds no memory between calls."""
        if self._vllm is not None:
            self._vllm.sleep()

    def close(self) -> None:
        """Shut down vLLM, if it was started."""
        if self._vllm is not None:
            self._vllm.close()
        self._vllm = None
