import math
import random
from collections import Counter
from dataclasses import replace

import oracle
import pytest
import torch
from models import CPU, EOS, SHAPES, TREE_SHAPES, make_episodes, make_model

from grpo_flow.grpo_stages.engines.protocols import Decoding, Episode, Request
from grpo_flow.grpo_stages.engines.sampling import engine_choice
from grpo_flow.grpo_stages.engines.sampling.decoders import CachedDecoder, PlainDecoder, choose_decoder
from grpo_flow.grpo_stages.engines.sampling.torch_sampler import TorchSampler
from grpo_flow.grpo_stages.engines.sampling.tree_decoder import TreeDecoder
from grpo_flow.storage import UserError

REQUESTS = [Request(episode.prompt_ids, seed) for seed, episode in enumerate(make_episodes())]


@pytest.mark.parametrize("kind", SHAPES)
def test_sampler_logprobs_are_the_models_at_the_temperature(kind):
    model, stops = make_model(kind), (EOS, 5, 9, 11)
    completions = TorchSampler(model, 1000).sample(REQUESTS, Decoding(12, 0.6, stops))
    for request, (ids, logprobs, finish_reason) in zip(REQUESTS, completions, strict=True):
        expected = oracle.token_logprobs(model.module, request.prompt_ids, ids, 0.6)
        assert logprobs == pytest.approx(expected.tolist(), abs=2e-4)
        assert not set(ids[:-1]) & set(stops)
        assert finish_reason == ("stop" if ids[-1] in stops else "length")
        assert finish_reason == "stop" or len(ids) == 12


@pytest.mark.parametrize("kind", ["llama", "qwen2", "gpt2", "mistral", "gemma2", "lfm2"])
def test_common_models_decode_with_a_cache(kind):
    assert choose_decoder(make_model(kind)) is (TreeDecoder if kind in TREE_SHAPES else CachedDecoder)


@pytest.mark.parametrize("seed", range(5))
@torch.no_grad()
def test_a_tree_decodes_as_each_row_alone_however_rows_split_move_and_end(seed):
    model, generator = make_model(), random.Random(seed)
    rows = list({tuple(episode.prompt_ids): None for episode in make_episodes(6, seed=seed)})
    decoder = TreeDecoder(model, 9, 8, generator.choice([8, 100]))
    hidden = decoder.start(rows)
    for _ in range(8):
        alone = torch.cat([PlainDecoder(model).start([row]) for row in rows])
        torch.testing.assert_close(hidden, alone, atol=1e-4, rtol=1e-4)
        parents = generator.choices(range(len(rows)), k=generator.randint(1, 9))
        tokens = generator.choices(range(40), k=len(parents))
        rows = [(*rows[parent], token) for parent, token in zip(parents, tokens, strict=True)]
        hidden = decoder.extend(parents, tokens)


@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_sampling_in_bfloat16_stays_near_the_learner(kind):
    model = make_model(kind, replace(CPU, precision="bfloat16"))
    completions = TorchSampler(model, 1000).sample(REQUESTS, Decoding(6, 1.0, (EOS,)))
    episodes = [
        Episode(request.prompt_ids, each.ids) for request, each in zip(REQUESTS, completions, strict=True)
    ]
    sampled = torch.tensor([value for each in completions for value in each.logprobs])
    assert (model.logprobs(episodes, 1.0, 1000) - sampled).abs().mean() < 0.05


def test_outputs_follow_the_models_distribution():
    model, count = make_model(vocab_size=4, initializer_range=0.08), 4000
    requests = [Request([1, 3], seed) for seed in range(count)]
    seen = Counter(tuple(c.ids) for c in TorchSampler(model, 1000).sample(requests, Decoding(2, 0.7, (EOS,))))
    outputs = [(EOS,), *((first, second) for first in (0, 1, 3) for second in range(4))]
    expected = {
        o: count * math.exp(oracle.token_logprobs(model.module, [1, 3], o, 0.7).sum().item()) for o in outputs
    }
    chi_square = sum((seen[output] - mean) ** 2 / mean for output, mean in expected.items())
    assert set(seen) <= set(outputs)
    assert chi_square < 32.9  # The 99.9th percentile at 12 degrees of freedom.


def test_an_output_depends_on_its_seed_and_not_on_its_batch():
    model, decoding = make_model(), Decoding(10, 1.0, (EOS,))
    together = [completion.ids for completion in TorchSampler(model, 1000).sample(REQUESTS, decoding)]
    assert together == [completion.ids for completion in TorchSampler(model, 1).sample(REQUESTS, decoding)]
    assert len({tuple(ids) for ids in together[:4]}) == 4


def test_greedy_decoding_matches_generate():
    model = make_model("qwen2")
    for request, completion in zip(
        REQUESTS, TorchSampler(model, 1000).sample(REQUESTS, Decoding(8, 0, (EOS,))), strict=True
    ):
        ids = torch.tensor([request.prompt_ids])
        expected = model.module.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=8)
        assert completion.ids == expected[0, ids.shape[1] :].tolist()


@pytest.mark.parametrize(
    ("device", "installed", "engine"),
    [("cuda", True, "vllm"), ("cuda", False, "torch"), ("cpu", True, "torch")],
)
def test_auto_picks_vllm_only_where_it_can_run(device, installed, engine, monkeypatch):
    monkeypatch.setattr(engine_choice, "find_spec", lambda _: object() if installed else None)
    monkeypatch.setattr(engine_choice, "version", lambda _: "0.35.0")
    assert engine_choice.choose_engine("auto", device)[0] == engine
    if engine == "torch":
        with pytest.raises(UserError, match=r"sampling\.engine=torch"):
            engine_choice.choose_engine("vllm", device)
