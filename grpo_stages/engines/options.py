"""The plain values that engines take. Each field means what the setting of that name does."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class LoraOptions:
    """The shape of a model's adapters."""

    rank: int = 16
    alpha: float = 32.0
    target_modules: str | tuple[str, ...] = "all-linear"


@dataclass(frozen=True)
class AdamWOptions:
    """All that an optimizer step needs besides its learning rate."""

    betas: tuple[float, float] = (0.9, 0.999)
    weight_decay: float = 0.0
    max_grad_norm: float = 1.0


@dataclass(frozen=True)
class LearnerOptions:
    """The device, the precision and the memory that models are asked to use."""

    device: str = "auto"
    precision: str = "auto"
    token_budget: int = 2048
    activation_checkpointing: bool = False
    offload: bool = False
    deterministic: bool = False
    matmul: str = "auto"
    batching: str = "auto"


@dataclass(frozen=True)
class VllmOptions:
    """How a vLLM engine is started."""

    gpu_memory_utilization: float = 0.3
    enforce_eager: bool = False
    tensor_parallel_size: int = 1
    options: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class HostOptions:
    """All that a process needs to know to hold a run's models and samplers."""

    learner: LearnerOptions
    vllm: VllmOptions
    engine: str
    max_temperature: float
