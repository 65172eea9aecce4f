"""Where a run's models live. `LocalHost` is the training process itself, and `scaling` has Ray's actors."""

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
    source: ModelSource | None  # None in the training process, whose torch sampler needs no weights.
    config_folder: Path
    max_tokens: int


class Policy(Reference, Protocol):
    @property
    def obstacle_to_trees(self) -> str | None: ...

    def weights_digest(self) -> str: ...

    def take_weights_of(self, other: Self) -> None: ...

    def offload(self) -> None: ...


P = TypeVar("P", bound=Policy)


class Host(Protocol[P]):
    def describe(self) -> dict[str, Any]:
        """All that the bits of a result depend on."""

    def choose_engine(self) -> tuple[str, str]: ...

    def policy(self, spec: PolicySpec, beside: P | None) -> P: ...

    def learner(self, model: P, stored_optimizer: Path | None, make_critic: MakeCritic) -> Learner: ...

    def reward_model(self, spec: RewardModelSpec) -> ScoringModel: ...

    def sampler(self, model: P, spec: Callable[[], SamplerSpec]) -> Sampler:
        """One whose next sync takes the weights of `model`."""

    def make_room(self) -> None:
        """Send a sampler that shares the learner's device to sleep."""

    def close(self) -> None: ...


class LocalHost:
    def __init__(self, options: HostOptions) -> None:
        self._options = options
        self._compute = compute = Compute.choose(options.learner)
        self._torch_samplers: weakref.WeakKeyDictionary[CausalModel, Sampler] = weakref.WeakKeyDictionary()
        self._vllm: VllmSampler | None = None
        if compute.device.type == "cpu":
            keep_freed_memory()

    def describe(self) -> dict[str, Any]:
        return self._compute.describe() | {"ranks": None}

    def choose_engine(self) -> tuple[str, str]:
        return engine_for(self._options, self._compute.device.type, shares_process=True)

    def policy(self, spec: PolicySpec, beside: CausalModel | None) -> CausalModel:
        return spec.build(self._compute, beside)

    def learner(self, model: CausalModel, stored_optimizer: Path | None, make_critic: MakeCritic) -> Learner:
        return TorchLearner(model, stored_optimizer, make_critic)

    def reward_model(self, spec: RewardModelSpec) -> ScoringModel:
        return spec.build(self._compute)

    def sampler(self, model: CausalModel, spec: Callable[[], SamplerSpec]) -> Sampler:
        self._sampled = weakref.proxy(model)  # No sampler keeps a dropped model in memory.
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
        if self._vllm is not None:
            self._vllm.sleep()

    def close(self) -> None:
        if self._vllm is not None:
            self._vllm.close()
        self._vllm = None
