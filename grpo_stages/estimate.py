"""Memory and disk, worked out from the models' shapes."""

from pathlib import Path
from typing import Any

import torch
import transformers

from grpo_flow.grpo_stages.config import Config, Lora
from grpo_flow.grpo_stages.engines.causal_model import GPU_CHUNK_FACTOR, LOGITS_PER_CHUNK
from grpo_flow.grpo_stages.engines.torch_sampler import CACHED_PER_BUDGET_TOKEN
from grpo_flow.grpo_stages.runtime import Runtime

FLOAT = 4
LIBRARY_BYTES = 0.8e9
TABLE_BYTES_PER_TOKEN = 12


def _parameters(model_config: Any, role: str) -> int:
    loader = transformers.AutoModelForCausalLM if role == "policy" else transformers.AutoModel
    with torch.device("meta"):
        return sum(parameter.numel() for parameter in loader.from_config(model_config).parameters())


def _is_for_gpus(config: Config) -> bool:
    """A config is often checked on a machine without them, so one that asks for vLLM or a cluster counts."""
    if config.learner.device != "auto":
        return config.learner.device == "cuda"
    return config.sampling.engine == "vllm" or bool(config.ray.address) or torch.cuda.is_available()


def _cache_bytes(shape: Any, tokens: int) -> float:
    heads = getattr(shape, "num_attention_heads", 1)
    width = shape.hidden_size * (getattr(shape, "num_key_value_heads", None) or heads) / heads
    return FLOAT * tokens * 2 * shape.num_hidden_layers * width


def _training_bytes(config: Config, shape: Any, tokens: int) -> float:
    width, layers = shape.hidden_size, shape.num_hidden_layers
    # What a gated block keeps for its backward pass: norms, attention's inputs and output, the MLP's four.
    layer = 10 * width + 4 * (getattr(shape, "intermediate_size", None) or 4 * width)
    kept = layers * width + layer if config.learner.activation_checkpointing else layers * layer
    logits = LOGITS_PER_CHUNK * (GPU_CHUNK_FACTOR if _is_for_gpus(config) else 1)
    return FLOAT * (tokens * kept + 2 * min(logits, tokens * shape.vocab_size))


def _gathered_bytes(shape: Any, weights: float) -> float:
    """What FSDP holds whole: the embeddings and two layers, each with a gradient and a buffer to send."""
    ends = (
        FLOAT * shape.vocab_size * shape.hidden_size * (2 - bool(getattr(shape, "tie_word_embeddings", True)))
    )
    return 3 * (ends + 2 * (weights - ends) / shape.num_hidden_layers)


def _sampler_bytes(config: Config, shape: Any, weights: float, sequence: int) -> dict[str, float]:
    """Of an actor, on one device. vLLM fills its share with cache, and this is what one group needs of it."""
    runtime, learner = Runtime.of(config), config.learner
    is_vllm = runtime.engine == "vllm" or (runtime.engine == "auto" and _is_for_gpus(config))
    cache = _cache_bytes(shape, CACHED_PER_BUDGET_TOKEN * max(learner.token_budget, sequence))
    if is_vllm:
        is_half = learner.precision == "bfloat16" or (learner.precision == "auto" and _is_for_gpus(config))
        part = (0.5 if is_half else 1) / runtime.vllm.tensor_parallel_size
        tokens = sequence + (config.sampling.group_size - 1) * config.sampling.max_new_tokens
        weights, cache = part * weights, part * _cache_bytes(shape, tokens)
    return {"weights": weights, "cache": cache, "libraries": LIBRARY_BYTES}


def _adapter_bytes(lora: Lora, model_config: Any) -> float:
    shape = model_config.get_text_config()
    inner = getattr(shape, "intermediate_size", None) or 4 * shape.hidden_size
    return FLOAT * lora.rank * shape.num_hidden_layers * (11 * shape.hidden_size + 3 * inner)


def _in_gb(parts: dict[str, float]) -> dict[str, float]:
    return {name: round(size / 1e9, 3) for name, size in (parts | {"total": sum(parts.values())}).items()}


def estimate(config: Config, model_configs: dict[str, Any], longest_prompt: int) -> dict[str, Any]:
    """`model_configs` are by role. Memory is that of one device. vLLM's comes on top while it samples."""
    parameters = {role: _parameters(model_config, role) for role, model_config in model_configs.items()}
    policy = FLOAT * parameters["policy"]
    reward = FLOAT * parameters.get("reward_model", parameters["policy"]) if config.reward_model else 0
    frozen = FLOAT * sum(count for role, count in parameters.items() if role.startswith("classifier"))
    sequence = longest_prompt + config.sampling.max_new_tokens
    # What is trained of each: with LoRA, about two thin matrices for each of a layer's seven.
    trained = _adapter_bytes(config.lora, model_configs["policy"]) if config.lora else policy
    own = config.reward_model.lora if config.reward_model else None
    reward_trained = (
        _adapter_bytes(own, model_configs.get("reward_model", model_configs["policy"])) if own else reward
    )
    recipe = config.algorithm.recipe
    runtime, shape = Runtime.of(config), model_configs["policy"].get_text_config()
    ranks, tokens = config.learner.processes, max(config.learner.token_budget, sequence)
    # With LoRA, one process holds the base once for all its models, but ranks hold one for each.
    base = policy * bool(config.lora and runtime.uses_ray)
    moments = 0 if config.learner.offload else 2 * trained
    holds_reference = config.algorithm.needs_reference and not (config.learner.offload and not config.lora)
    models: dict[str, float] = {
        "policy_and_optimizer": (policy if config.lora else 0) + trained + moments,
        "reference": (base + trained) * max(holds_reference, recipe.data == "starting"),
        "critic_and_optimizer": (base + trained + moments) * recipe.has_critic,
        "reward_models": reward + frozen,
        # The policy's gradient and the reward model's gradient and moments are never held together.
        "gradients": max(trained, 3 * reward_trained),
    }
    cache = 0 if runtime.uses_ray else _cache_bytes(shape, CACHED_PER_BUDGET_TOKEN * tokens)
    memory = {name: size / ranks for name, size in models.items()} | {
        "gathered": _gathered_bytes(shape, policy) * runtime.uses_ray,
        "activations": max(_training_bytes(config, shape, tokens), cache),
        "libraries": LIBRARY_BYTES,
    }
    rollouts = config.rounds * config.steps_per_round * config.prompts_per_step * config.sampling.group_size
    has_mid_round = 0 < config.checkpoint.every_steps < config.steps_per_round
    disk: dict[str, float] = {
        "checkpoints": 3 * trained * (1 + recipe.has_critic) * (config.rounds + has_mid_round),
        "starting_models": policy * Path(config.model.name).is_absolute()
        + trained * (config.sft is not None),
        "reward_models": reward_trained * (config.rounds + 1),
        "tables": TABLE_BYTES_PER_TOKEN * rollouts * config.sampling.max_new_tokens,
    }
    return {
        "parameters": parameters,
        "ranks": ranks,
        "samplers": runtime.samplers,
        "memory_gb": _in_gb(memory),
        "sampler_gb": _in_gb(_sampler_bytes(config, shape, policy, sequence)) if runtime.uses_ray else None,
        "host_gb": _in_gb({"weights": FLOAT * max(parameters.values())}) if runtime.uses_ray else None,
        "disk_gb": _in_gb(disk),
    }
