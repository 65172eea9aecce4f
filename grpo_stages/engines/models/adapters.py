"""LoRA through peft. An adapted model is stored as its trainable weights alone, since its base is fixed."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ....storage.errors import UserError, first_line
from ..devices.ranks import whole
from ..options import LoraOptions

TRAINABLE = "trainable*.safetensors"


def require_peft() -> Any:
    """Import and return peft, or raise a `UserError` that says how to install it."""
    try:
        import peft
    except ImportError as error:
        raise UserError('LoRA needs peft. Run pip install ".[lora]", or leave `lora` out.') from error
    return peft


def add_adapters(module: Any, settings: LoraOptions, seed: int) -> Any:
    """Add LoRA adapters to `module` in place, and freeze its base weights. Return peft's wrapper of it."""
    peft = require_peft()
    targets = (
        settings.target_modules if isinstance(settings.target_modules, str) else list(settings.target_modules)
    )
    # Outside the base model, an output head stays frozen, and a score head is trained whole.
    heads = {name: child for name, child in module.named_children() if child is not module.base_model}
    is_conv1d = any(isinstance(layer, Conv1D) for layer in module.modules())
    config = peft.LoraConfig(
        r=settings.rank,
        lora_alpha=settings.alpha,
        target_modules=targets,
        exclude_modules=f"({'|'.join(heads)})(\\..*)?",
        fan_in_fan_out=is_conv1d,
        task_type="CAUSAL_LM" if module.can_generate() else None,
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        try:
            wrapper = peft.get_peft_model(module, config)
        except ValueError as error:
            raise UserError(f"{first_line(error)} Correct lora.target_modules, or leave it out.") from error
    if hasattr(module.get_input_embeddings(), "lora_A"):
        raise UserError("The embeddings take no adapter. Remove them from lora.target_modules.")
    for head in () if module.can_generate() else heads.values():
        head.requires_grad_()
    return wrapper


def trainable(module: nn.Module) -> dict[str, nn.Parameter]:
    """Return the parameters that require a gradient, by name."""
    return {name: parameter for name, parameter in module.named_parameters() if parameter.requires_grad}


@torch.no_grad()
def load_trainable(module: nn.Module, folder: Path) -> None:
    """Overwrite the module's trainable parameters with those that `save_trainable` wrote to the folder."""
    stored = {name: weight for file in folder.glob(TRAINABLE) for name, weight in load_file(file).items()}
    for name, parameter in trainable(module).items():
        parameter.copy_(stored[name])


@torch.no_grad()
def share_frozen_weights(module: nn.Module, other: nn.Module) -> None:
    """Point the frozen parameters of `module` at those of `other`, so that their base is held once."""
    theirs = dict(other.named_parameters())
    for name, parameter in module.named_parameters():
        if not parameter.requires_grad:
            parameter.data = theirs[name].data
            parameter.is_shared_base = True  # type: ignore[attr-defined]


def _delta(adapter: Any) -> Tensor:
    """Return what an adapter adds to its weight. Sharded matrices are gathered first, for peft to reshape."""
    factors = [adapter.lora_A["default"], adapter.lora_B["default"]]
    own = [factor.weight for factor in factors]
    try:
        for factor in factors:
            factor.weight = nn.Parameter(whole(factor.weight.detach()))
        return adapter.get_delta_weight("default")
    finally:
        for factor, weight in zip(factors, own, strict=True):
            factor.weight = weight


def _unwrapped(name: str) -> str:
    return name.replace(".base_layer", "")


@torch.no_grad()
def merged_weights(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Yield the weights with any adapters merged in, under the names of the model without adapters.

    The module is not changed, because merging in place and unmerging would round the base weights.
    """
    # An adapter wraps a layer's `weight`, or one named stack of experts. Those of one layer are nested.
    adapters: dict[str, Any] = {
        f"{_unwrapped(name)}.{getattr(layer, 'parameter_name', 'weight')}": layer
        for name, layer in module.named_modules()
        if hasattr(layer, "lora_A")
    }
    for wrapped, tensor in module.state_dict().items():
        if (name := _unwrapped(wrapped)) in adapters:
            yield name, whole(tensor) + _delta(adapters[name])
        elif ".lora_" not in name:
            yield name, tensor
