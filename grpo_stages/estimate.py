"""Memory and disk, worked out from the models' shapes."""

from pathlib import Path
from typing import Any

import torch
import transformers

from grpo_flow.grpo_stages.config import Config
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


def _in_gb(parts: dict[str, float]) -> dict[str, float]:
    return {name: round(size / 1e9, 3) for name, size in (parts | {"total": sum(parts.values())}).items()}


def estimate(config: Config, model_configs: dict[str, Any], longest_prompt: int) -> dict[str, Any]:
    """`model_configs` are by role. vLLM's share of a GPU comes on top, but only while it samples."""
    parameters = {role: _parameters(model_config, role) for role, model_config in model_configs.items()}
    policy = FLOAT * parameters["policy"]
    reward = FLOAT * parameters.get("reward_model", parameters["policy"]) if config.reward_model else 0
    frozen = FLOAT * sum(count for role, count in parameters.items() if role.startswith("classifier"))
    sequence = longest_prompt + config.sampling.max_new_tokens
    memory: dict[str, float] = {
        "policy_and_optimizer": 3 * policy,
        "reference": policy,
        "reward_models": reward + frozen,
        # The policy's gradient and the reward model's gradient and moments are never held together.
        "gradients": max(policy, 3 * reward),
        "activations": _activation_bytes(config, model_configs["policy"].get_text_config(), sequence),
        "libraries": LIBRARY_BYTES,
    }
    rollouts = config.rounds * config.steps_per_round * config.prompts_per_step * config.sampling.group_size
    has_mid_round = 0 < config.checkpoint.every_steps < config.steps_per_round
    disk: dict[str, float] = {
        "checkpoints": 3 * policy * (config.rounds + has_mid_round),
        "starting_models": policy * (Path(config.model.name).is_absolute() + (config.sft is not None)),
        "reward_models": reward * (config.rounds + 1),
        "tables": TABLE_BYTES_PER_TOKEN * rollouts * config.sampling.max_new_tokens,
    }
    return {"parameters": parameters, "memory_gb": _in_gb(memory), "disk_gb": _in_gb(disk)}
