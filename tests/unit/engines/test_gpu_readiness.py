"""What a GPU needs, as far as a CPU can show it."""

import json
import subprocess
import sys
import types
from dataclasses import replace

import pytest
import reference_flash
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from models import CPU, EOS, make_episodes, make_model
from places import ROOT

from grpo_flow.flows.api import check
from grpo_flow.flows.reporting.display import describe_check
from grpo_flow.grpo_stages.config.loading import load_config
from grpo_flow.grpo_stages.config.runtime import Runtime
from grpo_flow.grpo_stages.engines import host
from grpo_flow.grpo_stages.engines.devices.compute import Compute
from grpo_flow.grpo_stages.engines.options import HostOptions
from grpo_flow.grpo_stages.engines.prefix_tree import tree_attention
from grpo_flow.grpo_stages.engines.prefix_tree.micro_batches import prefers_trees
from grpo_flow.grpo_stages.engines.prefix_tree.packing import pack_trees
from grpo_flow.grpo_stages.engines.protocols import Decoding, Request
from grpo_flow.grpo_stages.engines.sampling import engine_choice
from grpo_flow.grpo_stages.engines.sampling.torch_sampler import TorchSampler
from grpo_flow.grpo_stages.operations.estimate import estimate, memory_warnings
from grpo_flow.storage import UserError

GPU = replace(CPU, device=torch.device("cuda"), precision="bfloat16")
REQUESTS = [Request(episode.prompt_ids, seed) for seed, episode in enumerate(make_episodes(8, 20))]
LLAMA_8B = transformers.LlamaConfig(
    vocab_size=128256, hidden_size=4096, intermediate_size=14336, num_hidden_layers=32, num_key_value_heads=8
)


def test_on_a_simulated_gpu_the_results_are_the_cpus_and_the_host_seldom_waits():
    command = [
        sys.executable,
        ROOT / "benchmarks/device_work.py",
        "--layers=2",
        "--prompts=3",
        "--new-tokens=40",
    ]
    work = json.loads(subprocess.check_output(command))
    assert max(work.pop("difference from the CPU").values()) < 1e-5
    assert {phase: counts["waits"] for phase, counts in work.items()} == {
        "sampling": 4,  # After the first token, and then after every 16.
        "reference": 1,
        "gradient": 1,
        "digest": 1,
    }
    assert (work["gradient"]["attention calls"], work["gradient"]["attention shapes"]) == (2, 0)


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=8), min_size=1, max_size=12))
def test_in_one_call_every_token_sees_exactly_its_own_prefix(sequences):
    (tree,) = pack_trees(sequences, 100)
    # With equal scores and one-hot values, attention returns the set of nodes that each one sees.
    zeros, one_hot = torch.zeros(2, len(tree.tokens), 100), torch.eye(len(tree.tokens), 100)[None]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tree_attention, "varlen_attn", reference_flash.varlen_attn)
        visible = tree_attention.VarlenAttention(tree, CPU.device)(zeros, zeros[:1], one_hot, 1.0)[:, 1]
    for path in tree.paths.values():
        assert [visible[node].nonzero()[:, 0].tolist() for node in path] == [
            path[: n + 1] for n in range(len(path))
        ]


def test_a_flash_kernel_is_used_only_if_it_agrees_with_the_blocks(monkeypatch):
    def works():
        return tree_attention._varlen_works.__wrapped__(CPU.device, torch.bfloat16, (4, 16), (2, 16), (2, 16))

    assert not works()  # The CPU has none.
    monkeypatch.setattr(tree_attention, "varlen_attn", reference_flash.varlen_attn)
    assert works()
    tril = torch.Tensor.tril
    monkeypatch.setattr(torch.Tensor, "tril", lambda mask, _: tril(mask))  # It lines up the beginnings.
    assert not works()


@pytest.mark.parametrize(
    ("shared", "compute", "is_tree"),
    [
        (1, CPU, True),
        (1, GPU, False),
        (25, GPU, True),
        (25, replace(GPU, precision="float32"), False),
        (80, replace(GPU, precision="float32"), True),
        (1, replace(GPU, batching="tree"), True),
        (80, replace(CPU, batching="padded"), False),
    ],
)
def test_a_tree_is_chosen_by_what_it_saves_unless_the_user_says(shared, compute, is_tree):
    sequences = [[0] * shared + [output + 1] * (100 - shared) for output in range(8)]
    assert prefers_trees(sequences, 4096, compute) == is_tree


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(Compute, "on_gpu", True)
    monkeypatch.setattr(Compute, "free_bytes", lambda _: 2**30)
    yield
    torch.backends.cuda.enable_cudnn_sdp(True)


def test_cudnns_attention_is_turned_off(as_on_a_gpu):
    torch.backends.cuda.enable_cudnn_sdp(True)
    make_model()
    assert not torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_waves_follow_the_free_memory_and_change_no_token(kind, request, monkeypatch):
    requests = [each._replace(max_new_tokens=5 + each.seed % 30) for each in REQUESTS]
    model, decoding, decode, waves = make_model(kind), Decoding(34, 1.0, (EOS,)), TorchSampler._decode, []
    expected = [each.ids for each in TorchSampler(model, 100).sample(requests, decoding)]

    def sample(free_bytes, most_rows=1000):
        def counting(self, wave, decoding):
            if len(wave) > most_rows:
                raise torch.OutOfMemoryError
            waves.append(len(wave))
            return decode(self, wave, decoding)

        waves.clear()
        monkeypatch.setattr(Compute, "free_bytes", lambda _: free_bytes)
        monkeypatch.setattr(TorchSampler, "_decode", counting)
        assert [each.ids for each in TorchSampler(model, 100).sample(requests, decoding)] == expected
        return waves

    request.getfixturevalue("as_on_a_gpu")
    assert sample(2**30) == [160]
    assert 2 < len(sample(2**21)) < 6
    assert sample(2**30, most_rows=50) == [40] * 4


def test_lora_on_8b_fits_80_gb_beside_vllm_and_whole_training_is_warned_of():
    def needs(*overrides):
        return estimate(
            load_config("gsm8k", ["learner.token_budget=2048", *overrides]), {"policy": LLAMA_8B}, 512
        )

    adapted = needs("lora={}", "reward_model.lora={}")
    assert adapted["memory_gb"]["policy_and_optimizer"] == pytest.approx(7.5 * 2 + 0.53 * 4 + 0.5, abs=0.1)
    assert adapted["sampling_gb"]["vllm"] == pytest.approx(0.3 * adapted["gpu_gb"], abs=0.01)
    assert max(adapted["memory_gb"]["total"], adapted["sampling_gb"]["total"]) < 72
    assert not list(memory_warnings(adapted))
    assert "Use `lora`" in next(memory_warnings(needs()))
    for share, cure in ((0.9, "Lower"), (0.1, "Raise")):
        (warning,) = memory_warnings(
            needs("lora={}", "reward_model.lora={}", f"sampling.vllm.gpu_memory_utilization={share}")
        )
        assert f"{cure} sampling.vllm.gpu_memory_utilization" in warning


def test_check_shows_vllms_share():
    assert "vllm 24.0" in describe_check(check("tiny", ["sampling.engine=vllm"]))


@pytest.fixture
def with_vllm_for_gpus(monkeypatch):
    monkeypatch.setattr(engine_choice, "find_spec", lambda _: object())
    monkeypatch.setattr(engine_choice, "version", lambda _: "0.35.0")
    return lambda *overrides: Runtime.of(load_config("tiny", ["sampling.engine=auto", *overrides])).to(
        HostOptions
    )


def test_vllms_kernels_never_replace_the_learners(with_vllm_for_gpus, monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", types.ModuleType("vllm"))  # Any import from it would fail.
    monkeypatch.setattr(Compute, "choose", lambda _: GPU)
    assert host.LocalHost(with_vllm_for_gpus("learner.deterministic=true")).choose_engine()[0] == "vllm"
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    with pytest.raises(UserError, match=r"sampling\.replicas=1"):
        engine_choice.engine_for(with_vllm_for_gpus(), "cuda", shares_process=True)
    assert engine_choice.engine_for(with_vllm_for_gpus(), "cuda", shares_process=False)[0] == "vllm"


@pytest.mark.parametrize(
    ("option", "words"),
    [("load_format", "grpo-flow sets"), ("enforce_eager", "set sampling.vllm.enforce_eager")],
)
def test_vllm_options_that_are_ours_are_refused(option, words):
    with pytest.raises(UserError, match=words):
        load_config("tiny", [f"sampling.vllm.options.{option}=x"])
