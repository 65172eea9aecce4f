"""Small descriptions from which models are built. They can be sent to another process."""

from pathlib import Path
from typing import Any, NamedTuple

from .devices.compute import Compute
from .models import adapters
from .models.causal_model import CausalModel
from .models.critic import ValueModel
from .models.loading import ModelSource, load_causal_model, load_score_model, load_tokenizer
from .options import LoraOptions
from .training.reward_model import RewardModel


def _adapt(module: Any, lora: LoraOptions | None, seed: int, trained: Path | None, is_frozen: bool) -> Any:
    """Freeze the module, add adapters and load trained ones, as asked. Return peft's wrapper, or None."""
    if is_frozen:
        module.requires_grad_(False)
    wrapper = None if lora is None else adapters.add_adapters(module, lora, seed)
    if trained is not None:
        adapters.load_trainable(module, trained)
    return wrapper


class PolicySpec(NamedTuple):
    """The files and options from which a policy, a reference or a critic is built."""

    source: ModelSource
    seed: int = 0
    lora: LoraOptions | None = None
    trained_adapters: Path | None = None
    is_critic: bool = False
    trained_critic: Path | None = None
    is_frozen: bool = False  # It is never trained, so it may be held in bfloat16.

    def build(self, compute: Compute, beside: CausalModel | None = None) -> CausalModel:
        """Load the model onto the device. With LoRA, it shares its frozen base with the model `beside`."""
        module = load_causal_model(self.source)
        wrapper = _adapt(module, self.lora, self.seed, self.trained_adapters, self.is_frozen)
        if wrapper is not None and beside is not None:
            adapters.share_frozen_weights(module, beside.module)
        model = (ValueModel if self.is_critic else CausalModel)(module, compute, wrapper)
        if self.trained_critic is not None:
            adapters.load_trainable(module, self.trained_critic)
        return model


class RewardModelSpec(NamedTuple):
    """The files and options from which a reward model or a frozen classifier is built."""

    source: ModelSource
    tokenizer: ModelSource
    rewarded_class: int = 0
    seed: int = 0
    lora: LoraOptions | None = None
    trained_adapters: Path | None = None
    is_frozen: bool = False

    def merged(self) -> Any:
        """Load the plain transformers module on the CPU, with any adapters merged into it."""
        module = load_score_model(self.source, self.seed)
        wrapper = _adapt(module, self.lora, self.seed, self.trained_adapters, is_frozen=True)
        return module if wrapper is None else wrapper.merge_and_unload()

    def build(self, compute: Compute) -> RewardModel:
        """Load the model onto the device, with its tokenizer and any adapters."""
        module = load_score_model(self.source, self.seed)
        _adapt(module, self.lora, self.seed, self.trained_adapters, self.is_frozen)
        return RewardModel(module, load_tokenizer(self.tokenizer), compute, self.rewarded_class)
