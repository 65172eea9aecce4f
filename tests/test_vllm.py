"""Against real vLLM. `.ci/run` installs a CPU build in an environment of its own for these."""

from importlib.util import find_spec

import oracle
import pytest
import torch
from runs import SMOL, manifest, tables

from grpo_flow.flows.api import train
from grpo_flow.grpo_stages.config import Learner, Vllm
from grpo_flow.grpo_stages.engines.causal_model import CausalModel
from grpo_flow.grpo_stages.engines.compute import Compute
from grpo_flow.grpo_stages.engines.loading import ModelSource, load_causal_model, load_tokenizer
from grpo_flow.grpo_stages.engines.protocols import Decoding, Request
from grpo_flow.grpo_stages.engines.vllm_sampler import VllmSampler

pytestmark = pytest.mark.skipif(find_spec("vllm") is None, reason="vLLM is not installed")


class TestOneEngine:
    @pytest.fixture(scope="class")
    @classmethod
    def engine(cls, tmp_path_factory):
        compute = Compute.choose(Learner(precision="float32"))
        model, folder = (
            CausalModel(load_causal_model(ModelSource(SMOL)), compute),
            tmp_path_factory.mktemp("smol"),
        )
        model.module.config.save_pretrained(folder)
        (folder / "generation_config.json").write_text('{"do_sample": true, "top_k": 1}')
        sampler = VllmSampler(folder, model.named_weights, 256, compute, Vllm())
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


def test_two_rounds_on_one_engine(tmp_path, monkeypatch):
    started, start = [], VllmSampler.__init__
    monkeypatch.setattr(VllmSampler, "__init__", lambda *arguments: started.append(start(*arguments)))
    status = train(
        "tiny", tmp_path, ["sampling.engine=vllm", "rounds=2", "learner.precision=float32"], direct=True
    )
    assert (status.state, status.steps_done, len(started)) == ("finished", 8, 1)
    assert manifest(tmp_path, "round-002/step-0004/sample")["summary"]["engine"] == "vllm"
    metrics = tables(tmp_path, "*/*/update/metrics")
    assert metrics.weights_digest.nunique() == 8
    assert metrics.logprob_gap_max.max() < 1e-3


@pytest.mark.slow
def test_lora_reaches_vllm_merged(small, tmp_path):
    pytest.importorskip("peft")
    settings = [*small, "sampling.engine=vllm", "lora={}", "optimizer.learning_rate=3e-3", "rounds=1"]
    train("tiny", tmp_path / "run", settings, direct=True)
    metrics = tables(tmp_path / "run", "*/*/update/metrics")
    assert metrics.kl.max() > 1e-3
    assert metrics.logprob_gap_max.max() < 1e-3
