"""Tiny random models of 24 current architectures, and plain transformers as their oracle."""

import copy

import torch
import transformers

VOCABULARY = 96
_DENSE = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": VOCABULARY,
    "initializer_range": 0.15,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": None,
    "max_position_embeddings": 512,
}
_PADDED, _TIED = {"pad_token_id": 0}, {"tie_word_embeddings": True}
_WINDOWS = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}


def _rope(kind, **more):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 1e4, **more}}


_QWEN3 = _DENSE | {"head_dim": 16}
_QWEN3_5 = _QWEN3 | _rope(
    "default", partial_rotary_factor=0.5, mrope_section=[2, 1, 1], mrope_interleaved=True
)
_QWEN3_5 |= {"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 8}
_QWEN3_5 |= {"linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
_QWEN3_5_MOE = {key: value for key, value in _QWEN3_5.items() if key != "intermediate_size"} | _EXPERTS
_QWEN_VISION = {
    "vision_config": {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    | {"out_hidden_size": 32, "num_position_embeddings": 16},
    "image_token_id": 90,
    "video_token_id": 91,
    "vision_start_token_id": 92,
    "vision_end_token_id": 93,
}
_GEMMA3 = _DENSE | _WINDOWS | _PADDED | {"head_dim": 8}
_GEMMA4 = _GEMMA3 | {"global_head_dim": 16, "vocab_size_per_layer_input": VOCABULARY}
_GEMMA4 |= {"hidden_size_per_layer_input": 8, "final_logit_softcapping": 2.0}
_PHI = _DENSE | _PADDED | {"sliding_window": 262144}
LONGROPE_LIMIT = 32

# Name -> the model's type, and its config.
ARCHITECTURES = {
    "qwen2": ("qwen2", _DENSE | _TIED | {"sliding_window": 32768, "use_sliding_window": False}),
    "qwen3": ("qwen3", _QWEN3),
    "qwen3_yarn": ("qwen3", _QWEN3 | _rope("yarn", factor=4.0, original_max_position_embeddings=128)),
    "qwen3_moe": ("qwen3_moe", _QWEN3 | _EXPERTS),
    "qwen3_5_text": ("qwen3_5_text", _QWEN3_5),
    "qwen3_5": ("qwen3_5", _QWEN_VISION | _TIED | {"text_config": _QWEN3_5 | _TIED}),
    "qwen3_5_moe": (
        "qwen3_5_moe",
        _QWEN_VISION | {"text_config": _QWEN3_5_MOE | {"shared_expert_intermediate_size": 16}},
    ),
    "llama3": (
        "llama",
        _DENSE
        | _TIED
        | {"eos_token_id": [2, 3, 4]}
        | _rope(
            "llama3",
            rope_theta=5e5,
            factor=8.0,
            low_freq_factor=1.0,
            high_freq_factor=4.0,
            original_max_position_embeddings=64,
        ),
    ),
    "gemma2": (
        "gemma2",
        _DENSE
        | _PADDED
        | {"head_dim": 8, "sliding_window": 8, "query_pre_attn_scalar": 8}
        | {"final_logit_softcapping": 2.0, "attn_logit_softcapping": 0.5},
    ),
    "gemma3_text": ("gemma3_text", _GEMMA3),
    "gemma3": (
        "gemma3",
        {
            "text_config": _GEMMA3,
            "vision_config": {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
            | {"num_attention_heads": 2, "image_size": 16, "patch_size": 8},
        }
        | {"mm_tokens_per_image": 4, "image_token_index": 90, "boi_token_index": 91, "eoi_token_index": 92}
        | {"eos_token_id": [2, 5], "initializer_range": 0.15},
    ),
    "gemma4_text": ("gemma4_text", _GEMMA4),
    "gemma4": (
        "gemma4",
        {
            "text_config": _GEMMA4
            | {"num_hidden_layers": 4, "layer_types": _WINDOWS["layer_types"] * 2, "num_kv_shared_layers": 2}
        }
        | {"vision_config": None, "audio_config": None, "initializer_range": 0.15}
        | {"image_token_id": 90, "video_token_id": 91, "audio_token_id": 92},
    ),
    "gpt_oss": (
        "gpt_oss",
        _DENSE
        | {"head_dim": 8, "num_local_experts": 4, "num_experts_per_tok": 2}
        | {"sliding_window": 8, "max_position_embeddings": 131072},
    ),
    "phi3": ("phi3", _PHI),
    "phi3_longrope": (
        "phi3",
        _PHI
        | {"original_max_position_embeddings": LONGROPE_LIMIT}
        | _rope(
            "longrope",
            original_max_position_embeddings=LONGROPE_LIMIT,
            short_factor=[1.0] * 4,
            long_factor=[1.0, 4.0, 16.0, 40.0],
        ),
    ),
    "granite": (
        "granite",
        _DENSE
        | _TIED
        | {"logits_scaling": 8.0, "attention_multiplier": 0.1}
        | {"embedding_multiplier": 12.0, "residual_multiplier": 0.22},
    ),
    "granitemoehybrid": (
        "granitemoehybrid",
        _DENSE
        | {"logits_scaling": 8.0, "layer_types": ["mamba", "attention"], "shared_intermediate_size": 48}
        | {"mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 16}
        | {"num_local_experts": 0, "num_experts_per_tok": 0},
    ),
    "cohere": ("cohere", _DENSE | _PADDED | {"logit_scale": 0.25}),
    "cohere2": ("cohere2", _DENSE | _PADDED | _WINDOWS | {"logit_scale": 0.25}),
    "smollm3": ("smollm3", _DENSE | {"no_rope_layers": [1, 0]}),
    "olmo3": ("olmo3", _DENSE | _WINDOWS),
    "ministral3": (
        "ministral3",
        _DENSE
        | {"head_dim": 8}
        | _rope(
            "yarn",
            factor=16.0,
            original_max_position_embeddings=32,
            llama_4_scaling_beta=0.5,
            beta_fast=32.0,
            beta_slow=1.0,
            mscale=1.0,
            mscale_all_dim=1.0,
        ),
    ),
    "deepseek_v3": (
        "deepseek_v3",
        _DENSE
        | {"num_key_value_heads": 4, "n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1}
        | {"topk_group": 1, "moe_intermediate_size": 16, "first_k_dense_replace": 1, "kv_lora_rank": 8}
        | {"q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 8},
    ),
}


def save_architecture(name, folder, **changes):
    """Saves the model with no tokenizer. `changes` are to its text model's config."""
    kind, settings = copy.deepcopy(ARCHITECTURES[name])
    settings.get("text_config", settings).update(changes)
    is_multimodal = "text_config" in settings
    loader = transformers.AutoModelForImageTextToText if is_multimodal else transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    loader.from_config(transformers.AutoConfig.for_model(kind, **settings)).save_pretrained(folder)
    return folder


def plain_model(folder):
    """With each architecture's own reference code for attention, which leaves none of its variants out."""
    return transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager").eval()
