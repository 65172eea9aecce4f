"""Against real vLLM. `.ci/run` installs a CPU build in an environment of its own for these."""

import signal
import subprocess
import sys
import time
from contextlib import closing
from importlib.metadata import version
from importlib.util import find_spec

import oracle
import pytest
import torch
from architectures import save_architecture
from places import ROOT
from runs import GSM8K, SMOL, manifest, manifests, needs_gsm8k, tables

from grpo_flow.flows.api import audit, train
from grpo_flow.grpo_stages.engines.devices.compute import Compute
from grpo_flow.grpo_stages.engines.models.causal_model import CausalModel
from grpo_flow.grpo_stages.engines.models.loading import ModelSource, load_causal_model, load_tokenizer
from grpo_flow.grpo_stages.engines.models.scratch_model import make_tokenizer
from grpo_flow.grpo_stages.engines.options import LearnerOptions, LoraOptions, VllmOptions
from grpo_flow.grpo_stages.engines.protocols import Decoding, Request, Truncation
from grpo_flow.grpo_stages.engines.sampling import stop_strings, vllm_sampler
from grpo_flow.grpo_stages.engines.sampling.sampler_check import sampled_gap
from grpo_flow.grpo_stages.engines.sampling.vllm_sampler import VllmSampler
from grpo_flow.grpo_stages.engines.specs import PolicySpec
from grpo_flow.storage import GrpoFlowError, UserError

pytestmark = pytest.mark.skipif(find_spec("vllm") is None, reason="vLLM is not installed")


class TestOneEngine:
    @pytest.fixture(scope="class")
    @classmethod
    def engine(cls, tmp_path_factory):
        compute = Compute.choose(LearnerOptions(precision="float32"))
        model, folder = (
            CausalModel(load_causal_model(ModelSource(SMOL)), compute),
            tmp_path_factory.mktemp("smol"),
        )
        model.module.config.save_pretrained(folder)
        (folder / "generation_config.json").write_text('{"do_sample": true, "top_k": 1}')
        sampler = VllmSampler(
            folder, model.named_weights, 256, compute, VllmOptions(options={"max_num_seqs": 48})
        )
        sampler.sync("pretrained")
        # Long enough to fill a block of the prefix cache.
        prompt = load_tokenizer(ModelSource(SMOL))("Once upon a time there was a " * 20).input_ids
        yield model, sampler, [Request(prompt, seed) for seed in range(4)]
        sampler.close()

    @staticmethod
    def gap(model, sampler, requests):
        gaps = []
        for request, (ids, logprobs, _) in zip(
            requests, sampler.sample(requests, Decoding(6, 0.6, (2,))), strict=True
        ):
            with torch.no_grad():
                expected = oracle.token_logprobs(model.module, request.prompt_ids, ids, 0.6).cpu()
            gaps.append((expected - torch.tensor(logprobs)).abs().max().item())
        return max(gaps)

    def test_logprobs_are_the_learners_after_a_sync_and_after_sleep(self, engine):
        model, sampler, _ = engine
        assert model.module.lm_head.weight is model.module.model.embed_tokens.weight
        assert self.gap(*engine) < 1e-3
        torch.manual_seed(0)
        for sleeps in (False, True):
            with torch.no_grad():
                for parameter in model.module.parameters():
                    parameter += 0.01 * torch.randn_like(parameter)
            assert self.gap(*engine) > 0.01  # The engine has its own copy, which is now stale.
            if sleeps:
                sampler.shares_gpu = True  # The CPU build pauses and drops its cache, but frees no memory.
                sampler.sleep()
            sampler.sync(f"changed {sleeps}")
            assert self.gap(*engine) < 1e-3

    def test_sleep_drops_the_weights_and_lifts_the_memory_cap(self, engine, monkeypatch):
        _, sampler, _ = engine
        vllm, calls, caps = sampler._engine, [], [0.3]
        for name in ("sleep", "wake_up", "collective_rpc"):
            original = getattr(vllm, name)
            monkeypatch.setattr(
                vllm,
                name,
                lambda *a, original=original, **k: calls.append(a[0] if a else k) or original(*a, **k),
            )
        monkeypatch.setattr(vllm_sampler, "_swap_memory_cap", lambda cap: caps.append(cap) or caps[-2])
        monkeypatch.setattr(sampler, "shares_gpu", True)
        digest = sampler.weights_digest()
        sampler.sleep()
        assert caps[-1] == 1
        sampler.sync(digest)
        assert calls == [{"level": 2}, ["weights"], "reload_weights", ["kv_cache"]]
        assert caps[-1] == 0.3
        assert self.gap(*engine) < 1e-3

    @pytest.mark.parametrize("truncation", [Truncation(top_p=0.7), Truncation(0.02, 20, 0.9)])
    def test_a_truncated_distribution_is_the_learners(self, engine, truncation):
        model, sampler, requests = engine
        sampler.sync("for truncation")
        requests = [each._replace(prompt_ids=each.prompt_ids[:7]) for each in requests]
        completions = sampler.sample(requests, Decoding(6, 1.0, (2,), truncation))
        assert sampled_gap(model, requests, completions, 1.0, 256, truncation) < 1e-3
        assert sampled_gap(model, requests, completions, 1.0, 256) > 0.02

    def test_a_stop_string_ends_a_rollout_in_any_piece(self, engine, monkeypatch):
        model, sampler, requests = engine
        monkeypatch.setattr(stop_strings, "PIECE_TOKENS", 2)
        decode = load_tokenizer(ModelSource(SMOL)).decode
        (whole,) = sampler.sample(requests[:1], Decoding(8, 0, ()))
        stop = decode(whole.ids[:5])
        (cut,) = sampler.sample(requests[:1], Decoding(8, 0, (), None, (stop,), decode))
        assert (cut.ids, cut.finish_reason) == (whole.ids[:5], "stop")
        assert sampled_gap(model, requests[:1], [cut], 0, 256) < 1e-3

    def test_options_reach_vllm(self, engine):
        assert engine[1]._engine.llm_engine.vllm_config.scheduler_config.max_num_seqs == 48

    def test_samples_differ_by_seed_and_repeat_and_stop_at_every_eos(self, engine):
        _, sampler, requests = engine
        first, again = ([c.ids for c in sampler.sample(requests, Decoding(8, 2.0, (2,)))] for _ in range(2))
        assert first == again
        assert len(set(map(tuple, first))) == 4
        stops = (2, first[0][2], first[1][3])
        for ids, completion in zip(
            first[:2], sampler.sample(requests, Decoding(8, 2.0, stops)), strict=False
        ):
            end = min(index for index, token in enumerate(ids) if token in stops)
            assert (completion.ids, completion.finish_reason) == (ids[: end + 1], "stop")


def test_vllms_own_reason_for_not_starting_is_given_whole(tmp_path):
    folder, settings = save_architecture("llama3", tmp_path), VllmOptions(options={"max_model_len": 10**6})
    with pytest.raises(GrpoFlowError, match=r"(?s)vLLM did not start.*max_position_embeddings=512"):
        VllmSampler(folder, list, 64, Compute.choose(LearnerOptions()), settings)


def test_a_misspelt_option_is_refused_before_any_work(tmp_path):
    with pytest.raises(UserError, match="Did you mean `max_num_seqs`"):
        train("tiny", tmp_path, ["sampling.engine=vllm", "sampling.vllm.options.max_num_seq=8"], direct=True)
    assert not manifests(tmp_path)


_MROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25, "mrope_interleaved": True}
_QWEN3_5 = {
    "rope_parameters": _MROPE | {"mrope_section": [2, 1, 1]},
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "precision", "changes"),
    [
        *((name, "float32", {}) for name in ("gemma3", "gemma2", "qwen3")),
        ("qwen3_5", "bfloat16", _QWEN3_5),  # The CPU build runs it in no other precision.
    ],
)
def test_an_architecture_starts_without_a_tokenizer_and_takes_loras_weights(
    name, precision, changes, tmp_path
):
    folder, compute = (
        save_architecture(name, tmp_path, head_dim=32, **changes),
        Compute.choose(LearnerOptions(precision=precision)),
    )
    model = PolicySpec(ModelSource(str(folder)), lora=LoraOptions(rank=3)).build(compute)
    for key, parameter in model.module.named_parameters():
        if "lora_B" in key:
            parameter.data.normal_(std=0.02)
    requests = [Request([1, *range(10, 25)], seed) for seed in range(4)]
    with closing(VllmSampler(folder, model.named_weights, 32, compute, VllmOptions())) as sampler:
        sampler.sync("merged")
        completions = sampler.sample(requests, Decoding(8, 1.0, (2,)))
    assert sampled_gap(model, requests, completions, 1.0, 100) < (1e-4 if precision == "float32" else 0.05)


@pytest.mark.slow
def test_a_model_that_vllm_runs_through_transformers_still_trains(tmp_path):
    save_architecture("smollm3", tmp_path / "model", hidden_size=128, vocab_size=400)
    make_tokenizer().save_pretrained(tmp_path / "model")
    settings = [*_FEW_STEPS, f"model.name={tmp_path / 'model'}", "sft=null", "sampling.engine=vllm"]
    assert (
        train("tiny", tmp_path / "run", [*settings, "rewards=[{kind: length}]"], direct=True).steps_done == 4
    )
    assert tables(tmp_path / "run", "*/*/update/metrics").logprob_gap_max.max() < 1e-3


_FEW_STEPS = ["rounds=2", "steps_per_round=2", "prompts_per_step=2", "evaluation.max_prompts=4"]
_FEW_STEPS += ["reward_model.initial_prompts=2", "reward_model.heldout_prompts=2", "sampling.group_size=4"]
_SMALL = [
    "model.name=scratch:64x2",
    "data.train={task: sums}",
    "data.test={task: sums}",
    "sampling.max_new_tokens=24",
]
_REAL = [f"model.name={SMOL}", f"data.train={GSM8K}/train.jsonl", f"data.test={GSM8K}/test.jsonl"]
_REAL += ["sampling.max_new_tokens=160", "learner.token_budget=1024"]


@pytest.mark.parametrize(
    "job",
    [pytest.param(_SMALL, id="small"), pytest.param(_REAL, id="real", marks=[pytest.mark.slow, needs_gsm8k])],
)
def test_gsm8k_under_prefect_is_killed_and_resumes_on_one_engine(job, tmp_path, monkeypatch):
    pinned = (ROOT / "constraints-vllm.txt").read_text().split()
    assert f"prefect=={version('prefect')}" in pinned
    # Neither model is often right, so one more reward tells the rollouts of a group apart.
    (tmp_path / "variety.py").write_text(
        "def compute_score(completions, **_): return [len(set(c)) for c in completions]"
    )
    rewards = (
        f"{{kind: math_answer}}, {{kind: reward_model}}, {{kind: function, path: {tmp_path}/variety.py}}"
    )
    run, log, overrides = tmp_path / "run", tmp_path / "log", [*_FEW_STEPS, *job, f"rewards=[{rewards}]"]
    command = [
        sys.executable,
        "-m",
        "grpo_flow.flows.cli",
        "train",
        "gsm8k",
        "--run",
        run,
        "--set",
        *overrides,
    ]
    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file) as process:
        while process.poll() is None and not (run / "round-001/step-0002/score").exists():
            time.sleep(0.02)
        process.kill()
    assert process.returncode == -signal.SIGKILL, log.read_text()
    before, started, start = manifests(run), [], VllmSampler.__init__

    monkeypatch.setattr(VllmSampler, "__init__", lambda *arguments: started.append(start(*arguments)))
    status = train("gsm8k", run, overrides)
    assert (status.state, status.rounds_done, status.steps_done, len(started)) == ("finished", 2, 4, 1)
    assert before.items() <= manifests(run).items()
    assert manifest(run, "round-002/step-0002/sample")["summary"]["engine"] == "vllm"
    metrics = tables(run, "*/*/update/metrics")
    assert metrics.weights_digest.nunique() == 4
    assert metrics.logprob_gap_max.max() < 1e-3
    result = audit(run, recompute=True, trust_code=True)
    assert result.sound and result.recomputed > 20


@pytest.mark.slow
def test_lora_reaches_vllm_merged(small, tmp_path):
    pytest.importorskip("peft")
    settings = [*small, "sampling.engine=vllm", "lora={}", "optimizer.learning_rate=3e-3", "rounds=1"]
    train("tiny", tmp_path / "run", settings, direct=True)
    metrics = tables(tmp_path / "run", "*/*/update/metrics")
    assert metrics.kl.max() > 1e-3
    assert metrics.logprob_gap_max.max() < 1e-3


def test_the_logprob_gap_holds_across_turns(with_tools, tmp_path):
    settings = [*with_tools, "sampling.engine=vllm", "rounds=1", "steps_per_round=3", "reward_model=null"]
    train(
        "tiny",
        tmp_path,
        [*settings, "rewards=[{kind: math_answer}]", "optimizer.learning_rate=1e-3"],
        direct=True,
    )
    summary = manifest(tmp_path, "round-001/step-0003/sample")["summary"]
    assert (summary["engine"], summary["mean_turns"] > 1.5) == ("vllm", True)
    metrics = tables(tmp_path, "*/*/update/metrics")
    assert metrics.kl.max() > 1e-4
    assert metrics.logprob_gap_max.max() < 1e-3
    assert audit(tmp_path, recompute=True).sound
