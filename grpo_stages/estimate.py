"""Memory and disk, worked out from the models' shapes."""

from pathlib import Path
from typing import Any

import torch
import transformers

from grpo_flow.grpo_stages.config import Config, Lora
from grpo_flow.grpo_stages.engines.causal_model import GPU_CHUNK_FACTOR, LOGITS_PER_CHUNK
from grpo_flow.grpo_stages.engines.torch_sampler import CACHED_PER_BUDGET_TOKEN

FLOAT = 4
LIBRARY_BYTES = 0.8e9
TABLE_BYTES_PER_TOKEN = 12


def _parameters(model_config: Any, role: str) -> int:
    loader = transformers.AutoModelForCausalLM if role == "policy" else transformers.AutoModel
    with torch.device("meta"):
        return sum(parameter.numel() for parameter in loader.from_config(model_config).parameters())


def _activation_bytes(config: Config, shape: Any, longest_sequence: int) -> float:
    width, layers = shape.hidden_size, shape.num_hidden_layers
    tokens = max(config.learner.token_budget, longest_sequence)
    # What a gated block keeps for its backward pass: norms, attention's inputs and output, the MLP's four.
    layer = 10 * width + 4 * (getattr(shape, "intermediate_size", None) or 4 * width)
    kept = layers * width + layer if config.learner.activation_checkpointing else layers * layer
    training = tokens * kept + 2 * min(GPU_CHUNK_FACTOR * LOGITS_PER_CHUNK, tokens * shape.vocab_size)
    heads = getattr(shape, "num_attention_heads", 1)
    cache_width = width * (getattr(shape, "num_key_value_heads", None) or heads) / heads
    return FLOAT * max(training, CACHED_PER_BUDGET_TOKEN * tokens * 2 * layers * cache_width)


def _adapter_bytes(lora: Lora, model_config: Any) -> float:
    shape = model_config.get_text_config()
    inner = getattr(shape, "intermediate_size", None) or 4 * shape.hidden_size
    return FLOAT * lora.rank * shape.num_hidden_layers * (11 * shape.hidden_size + 3 * inner)


def _in_gb(parts: dict[str, float]) -> dict[str, float]:
    return {name: round(size / 1e9, 3) for name, size in (parts | {"total": sum(parts.values())}).items()}


def estimate(config: Config, model_configs: dict[str, Any], longest_prompt: int) -> dict[str, Any]:
    """`model_configs` are by role. vLLM's share of a GPU comes on top, but only while it samples."""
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
    memory: dict[str, float] = {
        "policy_and_optimizer": (policy if config.lora else 0) + 3 * trained,
        "reference": trained * max(config.algorithm.needs_reference, recipe.data == "starting"),
        "critic_and_optimizer": 3 * trained * recipe.has_critic,
        "reward_models": reward + frozen,
        # The policy's gradient and the reward model's gradient and moments are never held together.
        "gradients": max(trained, 3 * reward_trained),
        "activations": _activation_bytes(config, model_configs["policy"].get_text_config(), sequence),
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
    return {"parameters": parameters, "memory_gb": _in_gb(memory), "disk_gb": _in_gb(disk)}
