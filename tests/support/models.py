"""Small random models of real architectures, and batches for them."""

import random

import torch
import transformers

from grpo_flow.grpo_stages.algorithms.losses import GrpoLoss, per_output_mean_weights
from grpo_flow.grpo_stages.core.rollouts import Rollouts
from grpo_flow.grpo_stages.engines.devices.compute import Compute
from grpo_flow.grpo_stages.engines.models.causal_model import CausalModel
from grpo_flow.grpo_stages.engines.protocols import Episode

CPU = Compute(torch.device("cpu"))
VOCABULARY, EOS = 48, 2
_LLAMA_LIKE = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
TREE_SHAPES = {
    "llama": _LLAMA_LIKE | {"tie_word_embeddings": True},
    "qwen2": _LLAMA_LIKE,
    "qwen3": _LLAMA_LIKE | {"head_dim": 16},
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4},  # Has dropout by default.
    "granite": _LLAMA_LIKE | {"logits_scaling": 4.0},
    "mixtral": _LLAMA_LIKE | {"num_local_experts": 3, "sliding_window": None},
}
PADDED_SHAPES = {
    "mistral": _LLAMA_LIKE | {"sliding_window": 4},
    "gemma2": _LLAMA_LIKE | {"head_dim": 8, "sliding_window": 4, "final_logit_softcapping": 2.0},
    "gpt_neo": {"hidden_size": 32, "num_layers": 2, "num_heads": 4, "attention_types": [[["local"], 2]]},
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4},
    "rwkv": {"hidden_size": 32, "num_hidden_layers": 2, "rescale_every": 0},
    "lfm2": _LLAMA_LIKE | {"layer_types": ["conv", "full_attention"]},
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4},
    "mpt": {"d_model": 32, "n_layers": 2, "n_heads": 4},
}
SHAPES = TREE_SHAPES | PADDED_SHAPES


def make_module(kind="llama", seed=0, **changes):
    ids = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": EOS, "pad_token_id": EOS}
    config = transformers.AutoConfig.for_model(
        kind, **(ids | {"initializer_range": 0.15} | SHAPES[kind] | changes)
    )
    torch.manual_seed(seed)
    return transformers.AutoModelForCausalLM.from_config(config)


def make_model(kind="llama", compute=CPU, **changes):
    return CausalModel(make_module(kind, **changes), compute)


def make_episodes(groups=3, size=4, seed=0):
    """Prompts with a common start, and outputs of unequal length that branch, repeat and end in EOS."""
    generator = random.Random(seed)
    episodes = []
    for _ in range(groups):
        prompt = [1, 7, 8, *generator.choices(range(3, VOCABULARY), k=generator.randint(1, 6))]
        outputs = [[*generator.choices([5, 6], k=generator.randint(0, 7)), EOS] for _ in range(size - 1)]
        episodes += [Episode(prompt, output) for output in [*outputs, outputs[0]]]
    return episodes


def make_loss(episodes, logprobs, clip=0.2, kl_coef=0.3):
    """Old, reference and sampler log-probs far enough from `logprobs` for every term to act."""
    generator = torch.Generator().manual_seed(1)

    def near(scale):
        return logprobs + scale * torch.randn(len(logprobs), generator=generator)

    lengths = [len(episode.completion_ids) for episode in episodes]
    advantages = torch.randn(len(lengths), generator=generator).repeat_interleave(torch.tensor(lengths))
    return GrpoLoss(
        per_output_mean_weights(lengths), advantages, near(0.5), near(0.6), near(0.3), clip, kl_coef
    )


def gradient(module):
    parts = [torch.zeros_like(p) if p.grad is None else p.grad for p in module.parameters()]
    return torch.cat([part.flatten() for part in parts]).cpu()


def assert_same_gradient(actual, expected, tolerance=1e-4):
    assert expected.norm() > 0
    assert (actual - expected).norm() <= tolerance * expected.norm()


def make_batch(episodes, group_size=4):
    batch = Rollouts()
    batch.rollout_id = [str(index) for index in range(len(episodes))]
    batch.group_id = [str(index // group_size) for index in range(len(episodes))]
    batch.prompt_ids, batch.completion_ids, batch.loss_mask = zip(*episodes, strict=True)
    return batch
