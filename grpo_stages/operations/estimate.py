"""Estimates of the memory and disk that a run needs, from the shapes of its models."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

from ..config import Config, Lora, Runtime
from ..engines.devices.frozen_weights import narrow_frozen_weights
from ..engines.models.causal_model import GPU_CHUNK_FACTOR, LOGITS_PER_CHUNK
from ..engines.sampling.torch_sampler import CACHED_PER_BUDGET_TOKEN, cached_numbers

FLOAT = 4
LIBRARY_BYTES = 0.8e9
TABLE_BYTES_PER_TOKEN = 12
ASSUMED_GPU_BYTES = 80e9  # This is used on a machine that has no GPU.


class _Size(NamedTuple):
    parameters: int
    frozen_bytes: int  # The model's size while it is not trained.


def _size(model_config: Any, role: str, is_half: bool) -> _Size:
    loader = transformers.AutoModelForCausalLM if role == "policy" else transformers.AutoModel
    with torch.device("meta"):
        module = loader.from_config(model_config, dtype=torch.float32).requires_grad_(False)
    if is_half:
        narrow_frozen_weights(module)
    weights = list(module.parameters())
    return _Size(sum(each.numel() for each in weights), sum(each.nbytes for each in weights))


def _is_for_gpus(config: Config) -> bool:
    """Say whether the config is meant for GPUs.

    A config is often checked on a machine without them, so one that asks for vLLM or a cluster counts too.
    """
    if config.learner.device != "auto":
        return config.learner.device == "cuda"
    return config.sampling.engine == "vllm" or bool(config.ray.address) or torch.cuda.is_available()


def _is_half(config: Config) -> bool:
    precision = config.learner.precision
    return precision == "bfloat16" or (precision == "auto" and _is_for_gpus(config))


def _uses_vllm(config: Config) -> bool:
    return config.sampling.engine == "vllm" or (config.sampling.engine == "auto" and _is_for_gpus(config))


def _gpu_bytes() -> float:
    return torch.cuda.get_device_properties().total_memory if torch.cuda.is_available() else ASSUMED_GPU_BYTES


def _cache_bytes(shape: Any, tokens: int) -> float:
    return FLOAT * tokens * cached_numbers(shape)


def _training_bytes(config: Config, shape: Any, tokens: int) -> float:
    width, layers = shape.hidden_size, shape.num_hidden_layers
    # For its backward pass a layer keeps its norms, attention's inputs and output, and four MLP activations.
    layer = 10 * width + 4 * (getattr(shape, "intermediate_size", None) or 4 * width)
    kept = layers * width + layer if config.learner.activation_checkpointing else layers * layer
    logits = LOGITS_PER_CHUNK * (GPU_CHUNK_FACTOR if _is_for_gpus(config) else 1)
    return FLOAT * (tokens * kept + 2 * min(logits, tokens * shape.vocab_size))


def _gathered_bytes(shape: Any, weights: float) -> float:
    """Return the bytes that FSDP holds unsharded.

    These are the embeddings and two layers, each with a gradient and a buffer to send.
    """
    ends = (
        FLOAT * shape.vocab_size * shape.hidden_size * (2 - bool(getattr(shape, "tie_word_embeddings", True)))
    )
    return 3 * (ends + 2 * (weights - ends) / shape.num_hidden_layers)


def _sampler_bytes(config: Config, shape: Any, size: _Size, sequence: int) -> dict[str, float]:
    """Return the bytes on one device of a sampler that has its own copy of the weights.

    For vLLM, the cache is what one group needs.
    """
    weights: float = size.frozen_bytes
    cache = _cache_bytes(shape, CACHED_PER_BUDGET_TOKEN * max(config.learner.token_budget, sequence))
    if _uses_vllm(config):
        part = (0.5 if _is_half(config) else 1) / config.sampling.vllm.tensor_parallel_size
        tokens = sequence + (config.sampling.group_size - 1) * config.sampling.max_new_tokens
        weights, cache = part * FLOAT * size.parameters, part * _cache_bytes(shape, tokens)
    return {"weights": weights, "cache": cache, "libraries": LIBRARY_BYTES}


def _adapter_bytes(lora: Lora, model_config: Any) -> float:
    shape = model_config.get_text_config()
    inner = getattr(shape, "intermediate_size", None) or 4 * shape.hidden_size
    return FLOAT * lora.rank * shape.num_hidden_layers * (11 * shape.hidden_size + 3 * inner)


def _in_gb(parts: dict[str, float]) -> dict[str, float]:
    return {name: round(size / 1e9, 3) for name, size in (parts | {"total": sum(parts.values())}).items()}


def estimate(config: Config, model_configs: dict[str, Any], longest_prompt: int) -> dict[str, Any]:
    """Estimate a run's memory and disk in GB, part by part.

    `model_configs` holds the Hugging Face configs by role, and `longest_prompt` is in tokens. Memory is that
    of one device, in training and while vLLM samples there. An entry that does not apply is None.
    """
    sizes = {
        role: _size(model_config, role, _is_half(config)) for role, model_config in model_configs.items()
    }
    parameters = {role: size.parameters for role, size in sizes.items()}
    policy, frozen_policy = FLOAT * parameters["policy"], sizes["policy"].frozen_bytes
    scorer = sizes.get("reward_model", sizes["policy"]) if config.reward_model else _Size(0, 0)
    reward = FLOAT * scorer.parameters
    classifiers = sum(size.frozen_bytes for role, size in sizes.items() if role.startswith("classifier"))
    sequence = longest_prompt + config.sampling.max_new_tokens
    # These are the bytes that are trained. LoRA has about two thin matrices for each of a layer's seven.
    trained = _adapter_bytes(config.lora, model_configs["policy"]) if config.lora else policy
    own = config.reward_model.lora if config.reward_model else None
    reward_trained = (
        _adapter_bytes(own, model_configs.get("reward_model", model_configs["policy"])) if own else reward
    )
    recipe = config.algorithm.recipe
    runtime, shape = Runtime.of(config), model_configs["policy"].get_text_config()
    ranks, tokens = config.learner.processes, max(config.learner.token_budget, sequence)
    # With LoRA, one process holds the base once for all its models, but ranks hold one for each.
    base = frozen_policy * bool(config.lora and runtime.uses_ray)
    moments = 0 if config.learner.offload else 2 * trained
    holds_reference = config.algorithm.needs_reference and not (config.learner.offload and not config.lora)
    # The starting policy is held beside the reference, once that has been reset.
    holds_starting = recipe.data == "starting" or config.kl_rollouts > 0
    are_apart = config.kl_rollouts and config.algorithm.resolved().reset_reference
    frozen_copies = holds_reference + holds_starting if are_apart else max(holds_reference, holds_starting)
    models: dict[str, float] = {
        "policy_and_optimizer": (frozen_policy if config.lora else 0) + trained + moments,
        "reference": (base + trained if config.lora else frozen_policy) * frozen_copies,
        "critic_and_optimizer": (base + trained + moments) * recipe.has_critic,
        "reward_models": scorer.frozen_bytes + classifiers,
    }
    resting = sum(models.values()) / ranks
    # The policy's gradient is never held together with what the reward model takes while it is trained.
    models["gradients"] = max(trained, 3 * reward_trained + (0 if own else reward - scorer.frozen_bytes))
    shares_gpu = _uses_vllm(config) and _is_for_gpus(config) and runtime.shares_devices
    vllm = runtime.vllm.gpu_memory_utilization * _gpu_bytes()
    cache = 0 if runtime.uses_ray else _cache_bytes(shape, CACHED_PER_BUDGET_TOKEN * tokens)
    memory = {name: size / ranks for name, size in models.items()} | {
        "gathered": _gathered_bytes(shape, policy) * runtime.uses_ray,
        "activations": max(_training_bytes(config, shape, tokens), cache),
        "libraries": LIBRARY_BYTES,
    }
    rollouts = config.rounds * config.steps_per_round * config.rollouts_per_step
    has_mid_round = 0 < config.checkpoint.every_steps < config.steps_per_round
    disk: dict[str, float] = {
        "checkpoints": 3 * trained * (1 + recipe.has_critic) * (config.rounds + has_mid_round),
        "starting_models": policy * Path(config.model.name).is_absolute()
        + trained * (config.sft is not None),
        "reward_models": reward_trained * config.reward_model_trainings,
        "tables": TABLE_BYTES_PER_TOKEN * rollouts * config.sampling.max_new_tokens,
    }
    beside_vllm = {"models": resting, "vllm": vllm, "libraries": LIBRARY_BYTES}
    sampler = _sampler_bytes(config, shape, sizes["policy"], sequence)
    return {
        "parameters": parameters,
        "ranks": ranks,
        "samplers": runtime.samplers,
        "memory_gb": _in_gb(memory),
        "sampling_gb": _in_gb(beside_vllm) if shares_gpu else None,
        "sampler_gb": _in_gb(sampler) if runtime.uses_ray or _uses_vllm(config) else None,
        "gpu_gb": round(_gpu_bytes() / 1e9, 3) if _is_for_gpus(config) else None,
        "host_gb": _in_gb({"weights": FLOAT * max(parameters.values())}) if runtime.uses_ray else None,
        "disk_gb": _in_gb(disk),
    }


def memory_warnings(needs: dict[str, Any]) -> Iterator[str]:
    """Yield a warning if the result of `estimate` does not fit the GPU, or vLLM does not fit its share."""
    gpu, training, sampling = needs["gpu_gb"], needs["memory_gb"]["total"], needs["sampling_gb"]
    if gpu and training > gpu:
        yield (
            f"Training may need {training:.0f} GB, and the GPU has {gpu:.0f} GB. Use `lora`, "
            "learner.activation_checkpointing, a lower learner.token_budget or more learner.processes."
        )
    elif sampling and sampling["total"] > gpu:
        yield (
            f"With vLLM's share, sampling may need {sampling['total']:.0f} GB, and the GPU has "
            f"{gpu:.0f} GB. Lower sampling.vllm.gpu_memory_utilization."
        )
    if sampling and (least := needs["sampler_gb"]["weights"] + LIBRARY_BYTES / 1e9) > sampling["vllm"]:
        yield (
            f"vLLM needs more than {least:.0f} GB, and its share of the GPU's {gpu:.0f} GB is "
            f"{sampling['vllm']:.0f} GB. Raise sampling.vllm.gpu_memory_utilization."
        )
