"""On a real GPU. `scripts/gpu-check` runs these."""

import warnings
from contextlib import closing, contextmanager
from dataclasses import replace

import pytest
import torch
from architectures import ARCHITECTURES, save_architecture
from models import CPU, EOS, assert_same_gradient, gradient, make_episodes, make_loss, make_model

from grpo_flow.grpo_stages.algorithms.losses import SftLoss
from grpo_flow.grpo_stages.engines.devices.compute import Compute
from grpo_flow.grpo_stages.engines.models.loading import ModelSource
from grpo_flow.grpo_stages.engines.options import LearnerOptions, LoraOptions, VllmOptions
from grpo_flow.grpo_stages.engines.prefix_tree import tree_attention
from grpo_flow.grpo_stages.engines.protocols import Decoding, Episode, Request
from grpo_flow.grpo_stages.engines.sampling.sampler_check import DEFAULT_MAX_GAP, sampled_gap
from grpo_flow.grpo_stages.engines.sampling.torch_sampler import TorchSampler
from grpo_flow.grpo_stages.engines.sampling.vllm_sampler import VllmSampler
from grpo_flow.grpo_stages.engines.specs import PolicySpec
from grpo_flow.grpo_stages.engines.training.learner import TorchLearner

pytestmark = pytest.mark.gpu
EPISODES = make_episodes()
REQUESTS = [Request(episode.prompt_ids, seed) for seed, episode in enumerate(EPISODES)]
LOSS = SftLoss(torch.ones(sum(len(episode.completion_ids) for episode in EPISODES)))
TREES = LearnerOptions(precision="bfloat16", batching="tree")


@pytest.fixture
def gpu():
    return Compute.choose(LearnerOptions(precision="bfloat16"))


@pytest.mark.parametrize("name", ARCHITECTURES if torch.cuda.is_available() else ["qwen3_moe", "gemma3"])
@pytest.mark.parametrize(("precision", "lora"), [("float32", None), ("bfloat16", LoraOptions(rank=3))])
def test_an_architecture_trains_and_samples_as_on_the_cpu(name, precision, lora, gpu, tmp_path):
    spec = PolicySpec(ModelSource(str(save_architecture(name, tmp_path))), lora=lora)
    model, expected = spec.build(replace(gpu, precision=precision)), spec.build(CPU)
    logprobs = [each.backward(EPISODES, LOSS, 1.0, 100) for each in (model, expected)]
    assert (logprobs[0] - logprobs[1]).abs().mean() < DEFAULT_MAX_GAP[precision] / 2
    assert_same_gradient(gradient(model.module), gradient(expected.module), 0.25 if lora else 0.01)
    completions = TorchSampler(model, 100).sample(REQUESTS, Decoding(20, 1.0, (EOS,)))
    assert sampled_gap(model, REQUESTS, completions, 1.0, 100) < DEFAULT_MAX_GAP[precision] / 2


@pytest.mark.parametrize("kind", ["llama", "qwen3", "gpt2"])
def test_flash_attention_takes_a_tree_in_one_call_a_layer(kind, monkeypatch):
    model, expected, calls = make_model(kind, Compute.choose(TREES)), make_model(kind), []
    model.logprobs(EPISODES, 1.0, 1000)  # The first call also tries the kernel.
    attend = tree_attention.varlen_attn
    monkeypatch.setattr(tree_attention, "varlen_attn", lambda *a, **k: calls.append(1) or attend(*a, **k))
    for each in (model, expected):
        each.backward(EPISODES, LOSS, 1.0, 1000)
    assert len(calls) == 2
    assert_same_gradient(gradient(model.module), gradient(expected.module), 0.1)


@contextmanager
def counting_waits():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield lambda: sum("called a synchronizing" in str(each.message) for each in caught)
        finally:
            torch.cuda.set_sync_debug_mode("default")


def test_the_host_seldom_waits():
    model = make_model("llama", Compute.choose(TREES))
    sampler, decoding = TorchSampler(model, 1000), Decoding(65, 1.0, ())
    sampler.sample(REQUESTS, decoding)
    with counting_waits() as waits:
        sampler.sample(REQUESTS, decoding)
        assert 0 < waits() <= 10
    with counting_waits() as waits:
        model.backward(EPISODES, LOSS, 1.0, 17)
        assert 0 < waits() <= 2
    assert not torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize("batching", ["tree", "padded"])
def test_deterministic_kernels_repeat_a_gradient(batching, gpu):
    compute = Compute.choose(LearnerOptions(precision=gpu.precision, batching=batching, deterministic=True))
    model, episodes = make_model("llama", compute), [Episode([1] * 40, [5 + n] * 200) for n in range(8)]
    learner, gradients = TorchLearner(model), []
    loss = make_loss(episodes, model.logprobs(episodes, 1.0, 4096))
    for _ in range(2):
        learner.backward(episodes, loss, 1.0, 4096)
        gradients.append(gradient(model.module))
    assert torch.equal(*gradients)


def test_vllm_gives_its_memory_back_and_wakes_with_the_learners_weights(tmp_path):
    pytest.importorskip("vllm")
    compute = Compute.choose(LearnerOptions(deterministic=True))
    model = PolicySpec(ModelSource(str(save_architecture("qwen3", tmp_path, head_dim=64)))).build(compute)
    with closing(
        VllmSampler(tmp_path, model.named_weights, 64, compute, VllmOptions(enforce_eager=True))
    ) as sampler:
        for digest in ("first", "first", "second"):
            sampler.sync(digest)
            completions = sampler.sample(REQUESTS, Decoding(12, 1.0, (EOS,)))
            awake, total = torch.cuda.mem_get_info()
            sampler.sleep()
            assert torch.cuda.get_per_process_memory_fraction() == 1
            assert torch.cuda.mem_get_info()[0] - awake > 0.1 * total
            assert sampled_gap(model, REQUESTS, completions, 1.0, 100) < 0.05
            model.backward(EPISODES, LOSS, 1.0, 100)
            assert all(each.grad.norm() > 0 for each in model.module.parameters())
