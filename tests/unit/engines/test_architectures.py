"""Today's architectures against plain transformers. `scripts/test-oldest` takes its oldest version."""

import random
import shutil
from dataclasses import replace

import oracle
import pytest
import torch
import transformers
from architectures import ARCHITECTURES, LONGROPE_LIMIT, plain_model, save_architecture
from models import CPU, assert_same_gradient
from safetensors.torch import load_file, save_file

from grpo_flow.flows.api import train
from grpo_flow.grpo_stages import plan
from grpo_flow.grpo_stages.algorithms.losses import SftLoss
from grpo_flow.grpo_stages.config.loading import load_config
from grpo_flow.grpo_stages.core.context_length import context_length
from grpo_flow.grpo_stages.engines.devices.compute import Compute
from grpo_flow.grpo_stages.engines.models import adapters
from grpo_flow.grpo_stages.engines.models.loading import ModelSource
from grpo_flow.grpo_stages.engines.models.scratch_model import make_tokenizer
from grpo_flow.grpo_stages.engines.options import LoraOptions
from grpo_flow.grpo_stages.engines.protocols import Decoding, Episode, Request
from grpo_flow.grpo_stages.engines.sampling.decoders import PlainDecoder
from grpo_flow.grpo_stages.engines.sampling.torch_sampler import TorchSampler
from grpo_flow.grpo_stages.engines.specs import PolicySpec
from grpo_flow.grpo_stages.execution.model_specs import ModelSpecs
from grpo_flow.grpo_stages.operations.estimate import estimate
from grpo_flow.storage.run_folder import RunFolder

LORA, TEMPERATURE, NEW_TOKENS = LoraOptions(rank=3), 0.8, 11
HALF = replace(CPU, precision="bfloat16")


def episodes_for(model):
    """Longer than the windows, and one of them as long as the context allows, up to 45 tokens."""
    generator, longest = random.Random(0), min(45, context_length(model.module.config))
    prompts = [[1, *generator.choices(range(6, 90), k=length - 1)] for length in (5, longest - NEW_TOKENS)]
    return [
        Episode(prompt, generator.choices(range(6, 90), k=length))
        for prompt in prompts
        for length in (3, NEW_TOKENS)
    ]


@pytest.fixture(scope="module", params=ARCHITECTURES)
def folder(request, tmp_path_factory):
    return save_architecture(request.param, tmp_path_factory.mktemp(request.param))


def build(folder, lora, compute=CPU, **fields):
    model = PolicySpec(ModelSource(str(folder)), lora=lora, **fields).build(compute)
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.module.named_parameters():
        if "lora_B" in name:  # They start at zero, where a fault in merging would not show.
            parameter.data.copy_(0.02 * torch.randn(parameter.shape, generator=generator))
    return model


@pytest.fixture(scope="module", params=[None, LORA], ids=["whole", "lora"])
def pair(request, folder):
    """Our model, and the same in plain transformers and peft."""
    model, plain = build(folder, request.param), plain_model(folder)
    if request.param:
        adapters.add_adapters(plain, LORA, 0)
        plain.load_state_dict(model.module.state_dict())
    return model, plain.eval()


def plain_logprobs(plain, episodes):
    return torch.cat([oracle.token_logprobs(plain, *episode[:2], TEMPERATURE) for episode in episodes])


def gradient(module):
    trained = adapters.trainable(module).values()
    return torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in trained])


def test_logprobs_and_gradients(pair):
    model, plain = pair
    episodes = episodes_for(model)
    expected = plain_logprobs(plain, episodes)
    loss = SftLoss(torch.linspace(-1, 2, len(expected)))
    loss(expected).backward()
    torch.testing.assert_close(model.backward(episodes, loss, TEMPERATURE, 100), expected, atol=2e-4, rtol=0)
    assert_same_gradient(gradient(model.module), gradient(plain), 5e-4)


@pytest.mark.parametrize("as_on_a_gpu", [False, True], ids=["cpu", "gpu's way"])
@torch.no_grad()
def test_sampling(pair, as_on_a_gpu, monkeypatch):
    model, plain = pair
    monkeypatch.setattr(Compute, "on_gpu", as_on_a_gpu)
    monkeypatch.setattr(Compute, "free_bytes", lambda _: 2**30)
    requests = [Request(episode.prompt_ids, seed) for seed, episode in enumerate(episodes_for(model))]
    sampler = TorchSampler(model, 100)
    assert sampler._decoder is not PlainDecoder
    assert sampler._decoder.takes_unequal_prompts or not as_on_a_gpu
    completions = sampler.sample(requests, Decoding(NEW_TOKENS, TEMPERATURE, (2, 7, 8, 9)))
    episodes = [
        Episode(request.prompt_ids, each.ids) for request, each in zip(requests, completions, strict=True)
    ]
    sampled = torch.tensor([value for each in completions for value in each.logprobs])
    torch.testing.assert_close(sampled, plain_logprobs(plain, episodes), atol=2e-4, rtol=0)


@torch.no_grad()
def test_the_weights_for_vllm_have_the_checkpoints_names_and_are_the_policy(pair, folder, tmp_path):
    model, plain = pair
    sent = {name: tensor.clone().contiguous() for name, tensor in model.named_weights()}
    stored = {name for name in load_file(folder / "model.safetensors") if "visual." not in name}
    assert stored <= sent.keys()
    assert all(name.endswith("lm_head.weight") for name in sent.keys() - stored)  # A tied one.
    shutil.copy(folder / "config.json", tmp_path)
    save_file({name: sent[name] for name in stored}, tmp_path / "model.safetensors")
    episodes = episodes_for(model)
    torch.testing.assert_close(
        plain_logprobs(plain_model(tmp_path), episodes), plain_logprobs(plain, episodes), atol=2e-4, rtol=0
    )


def test_a_frozen_copy_in_bfloat16_gives_the_policys_logprobs(folder):
    policy, frozen = build(folder, None, HALF), build(folder, None, HALF, is_frozen=True)
    sizes = [sum(each.nbytes for each in model.module.parameters()) for model in (policy, frozen)]
    assert sizes[1] < 0.7 * sizes[0]
    assert frozen.obstacle_to_trees == policy.obstacle_to_trees
    episodes = episodes_for(policy)
    gap = (policy.logprobs(episodes, TEMPERATURE, 100) - frozen.logprobs(episodes, TEMPERATURE, 100)).abs()
    has_experts = any(".experts." in name for name in policy.module.state_dict())  # Autocast skips those.
    assert gap.mean() <= (0.02 if has_experts else 0)


def test_lora_trains_and_samples_on_a_base_in_bfloat16(folder):
    half, full = build(folder, LORA, HALF), build(folder, LORA)
    assert any(each.dtype == torch.bfloat16 for each in half.module.parameters())
    assert {each.dtype for each in adapters.trainable(half.module).values()} == {torch.float32}
    episodes = episodes_for(half)
    loss = SftLoss(torch.ones(sum(len(each.completion_ids) for each in episodes)))
    logprobs = [model.backward(episodes, loss, TEMPERATURE, 100) for model in (half, full)]
    assert (logprobs[0] - logprobs[1]).abs().mean() < 0.05
    assert_same_gradient(gradient(half.module), gradient(full.module), 0.2)
    assert TorchSampler(half, 100)._decoder is not PlainDecoder


@torch.no_grad()
def test_longrope_ends_the_context_where_logprobs_begin_to_depend_on_the_batch(tmp_path):
    model = build(save_architecture("phi3_longrope", tmp_path), None)
    assert context_length(model.module.config) == LONGROPE_LIMIT
    short = Episode([1, 9, 8], [7, 6, 5])
    alone = model.logprobs([short], 1.0, 1000)

    def change_beside(length):
        return (model.logprobs([short, Episode([1] * (length - 1), [5])], 1.0, 1000)[:3] - alone).abs().max()

    assert change_beside(LONGROPE_LIMIT) < 1e-5 < 0.01 < change_beside(LONGROPE_LIMIT + 2)


@pytest.mark.parametrize("version", [1, 2])
def test_a_run_keeps_the_attention_that_it_began_with(version, tmp_path, monkeypatch):
    """The oldest transformers chooses one for Gemma 2 that drops the soft-capping."""
    make_tokenizer().save_pretrained(save_architecture("gemma2", tmp_path / "model", vocab_size=400))
    monkeypatch.setattr(plan, "MODEL", replace(plan.MODEL, version=version))
    settings = [f"model.name={tmp_path / 'model'}", "sft=null", "rounds=0", "evaluation.max_prompts=0"]
    train("tiny", tmp_path / "run", [*settings, "reward_model=null", "rewards=[{kind: length}]"], direct=True)
    run = RunFolder(tmp_path / "run")
    ours = ModelSpecs(run).policy(run.artifacts("model")[0]).build(CPU).module.config._attn_implementation
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model").config._attn_implementation
    assert ours == (theirs if version == 1 else "eager")


def test_check_counts_the_weights(folder):
    needs = estimate(load_config("gsm8k"), {"policy": transformers.AutoConfig.from_pretrained(folder)}, 100)
    assert needs["parameters"]["policy"] == sum(each.numel() for each in plain_model(folder).parameters())
