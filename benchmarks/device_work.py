"""What one step of `gsm8k` asks of a GPU: kernel launches, waits of the host, and shapes of attention.

    python benchmarks/device_work.py

It needs no GPU. It runs the engines on a simulated one, with a thin model of three layers. No count goes by
the width, and launches and attention calls grow with the depth. It also compares the results with the CPU's.
"""

import argparse
import json
import random
from collections.abc import Callable
from functools import partial
from typing import Any

import reference_flash
import simulated_gpu
import torch
import transformers

from grpo_flow.grpo_stages.algorithms.losses import GrpoLoss, per_output_mean_weights
from grpo_flow.grpo_stages.engines.devices.compute import Compute
from grpo_flow.grpo_stages.engines.models import causal_model
from grpo_flow.grpo_stages.engines.models.causal_model import CausalModel
from grpo_flow.grpo_stages.engines.prefix_tree import tree_attention
from grpo_flow.grpo_stages.engines.protocols import Decoding, Episode, Request
from grpo_flow.grpo_stages.engines.sampling.torch_sampler import TorchSampler

VOCABULARY, QWEN_VOCABULARY = 512, 151936
FREE_BYTES = 60 * 10**9 // 64  # Qwen2.5-0.5B caches 64 times as much for a token as this model does.
TOKEN_BUDGET, GROUP_SIZE, SYSTEM_TOKENS = 4096, 8, 30
EOS_IDS = (0, 1)  # Of a nearly even distribution, so an output has about 220 tokens.


def make_model(layers: int, compute: Compute) -> CausalModel:
    shape = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.Qwen2Config(vocab_size=VOCABULARY, num_hidden_layers=layers, **shape)
    torch.manual_seed(0)
    return CausalModel(transformers.Qwen2ForCausalLM(config), compute)


def make_requests(prompts: int) -> list[Request]:
    """A shared system prompt, and questions of 30 to 110 tokens."""
    generator = random.Random(0)
    questions = [
        generator.choices(range(2, VOCABULARY), k=generator.randint(30, 110)) for _ in range(prompts)
    ]
    rows = [[*range(2, 2 + SYSTEM_TOKENS), *question] for question in questions for _ in range(GROUP_SIZE)]
    return [Request(row, seed) for seed, row in enumerate(rows)]


def step(
    model: CausalModel, arguments: argparse.Namespace, measure: Callable[..., Any]
) -> list[torch.Tensor]:
    """Returns the sampler's log-probs, the learner's, and the gradient."""
    requests, sampler = make_requests(arguments.prompts), TorchSampler(model, TOKEN_BUDGET)
    completions = measure("sampling", sampler.sample, requests, Decoding(arguments.new_tokens, 1.0, EOS_IDS))
    episodes = [
        Episode(request.prompt_ids, each.ids) for request, each in zip(requests, completions, strict=True)
    ]
    sampled = torch.tensor([value for each in completions for value in each.logprobs])
    reference = measure("reference", model.logprobs, episodes, 1.0, TOKEN_BUDGET)
    weights = per_output_mean_weights([len(each.ids) for each in completions])
    loss = GrpoLoss(weights, torch.linspace(-1, 1, len(sampled)), reference, sampled, None, 0.2, 0.04)
    logprobs = measure("gradient", model.backward, episodes, loss, 1.0, TOKEN_BUDGET)
    measure("digest", model.weights_digest)
    return [sampled, logprobs, torch.cat([each.grad.flatten() for each in model.module.parameters()]).cpu()]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--layers", type=int, default=3)
    parser.add_argument("--prompts", type=int, default=32)
    parser.add_argument("--new-tokens", type=int, default=512)
    parser.add_argument("--batching", choices=["tree", "padded"], default="tree")
    parser.add_argument("--blocks", action="store_true", help="attend in blocks, as a GPU does in float32")
    arguments, results = parser.parse_args(), {}

    def measure(phase: str, function: Callable[..., Any], *inputs: Any) -> Any:
        simulated_gpu.counts.clear()
        simulated_gpu.attention_shapes.clear()
        value = function(*inputs)
        counts = {name: simulated_gpu.counts[name] for name in ("launches", "waits", "attention calls")}
        results[phase] = counts | {"attention shapes": len(simulated_gpu.attention_shapes)}
        return value

    expected = step(make_model(arguments.layers, Compute(torch.device("cpu"))), arguments, measure)
    causal_model.LOGITS_PER_CHUNK = causal_model.LOGITS_PER_CHUNK * VOCABULARY // QWEN_VOCABULARY
    Compute.free_bytes = lambda _: FREE_BYTES
    tree_attention.VARLEN_DTYPES = () if arguments.blocks else (torch.float32,)
    tree_attention.varlen_attn = partial(simulated_gpu.as_one_kernel, reference_flash.varlen_attn)
    with simulated_gpu.simulating():
        compute = Compute(simulated_gpu.DEVICE, deterministic=False, batching=arguments.batching)
        actual = step(make_model(arguments.layers, compute), arguments, measure)
    results["difference from the CPU"] = {
        name: ((ours - theirs).norm() / theirs.norm()).item() if ours.shape == theirs.shape else None
        for name, ours, theirs in zip(("sampler", "learner", "gradient"), actual, expected, strict=True)
    }
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
