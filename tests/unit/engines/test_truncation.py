"""Sampling from only the likeliest tokens, and stop strings."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from models import EOS, make_model

from grpo_flow.grpo_stages.engines.models.truncation import truncated
from grpo_flow.grpo_stages.engines.protocols import Decoding, Request, Truncation
from grpo_flow.grpo_stages.engines.sampling import stop_strings
from grpo_flow.grpo_stages.engines.sampling.sampler_check import sampled_gap
from grpo_flow.grpo_stages.engines.sampling.torch_sampler import TorchSampler


def kept(chances, min_p, top_k, top_p):
    """Each kept token's new probability."""
    ranked = sorted(range(len(chances)), key=lambda token: -chances[token])
    ranked = [token for token in ranked if chances[token] >= min_p * max(chances)][: top_k or None]
    total, chosen = sum(chances[token] for token in ranked), []
    while sum(chances[token] for token in chosen) < top_p * total - 1e-12:
        chosen.append(ranked[len(chosen)])
    return {token: chances[token] / sum(chances[each] for each in chosen) for token in chosen}


@given(
    st.integers(0, 999),
    st.sampled_from([0, 0.1, 1]),
    st.integers(0, 12),
    st.sampled_from([1e-9, 0.5, 0.9, 1]),
)
def test_the_kept_tokens_are_the_oracles(seed, min_p, top_k, top_p):
    logprobs = torch.randn(1, 10, generator=torch.Generator().manual_seed(seed)).log_softmax(-1)
    found = truncated(logprobs, Truncation(min_p, top_k, top_p)).softmax(-1)[0].tolist()
    expected = kept(logprobs[0].double().exp().tolist(), min_p, top_k, top_p)
    assert found == pytest.approx([expected.get(token, 0) for token in range(10)], abs=1e-6)


def test_the_sampler_draws_from_that_distribution_and_the_guard_knows_it():
    model, truncation, prompt = make_model(), Truncation(0.05, 12, 0.8), [1, 7, 8]
    requests = [Request(prompt, seed) for seed in range(2000)]
    completions = TorchSampler(model, 4096).sample(requests, Decoding(2, 0.7, (EOS,), truncation))
    chances = (model.module(torch.tensor([prompt])).logits[0, -1] / 0.7).softmax(-1).tolist()
    expected, firsts = kept(chances, *truncation), [each.ids[0] for each in completions]
    assert {token: firsts.count(token) / 2000 for token in set(firsts)} == pytest.approx(expected, abs=0.03)
    assert all(
        math.isclose(math.exp(each.logprobs[0]), expected[each.ids[0]], rel_tol=1e-4) for each in completions
    )
    assert sampled_gap(model, requests, completions, 0.7, 99, truncation) < 1e-5
    assert sampled_gap(make_model(seed=1), requests, completions, 0.7, 99, truncation) > 0.1


def letters(ids):
    return "".join("abc"[token % 3] + "-" * (token % 2) for token in ids)


@pytest.mark.parametrize("in_pieces", [False, True])
def test_a_rollout_ends_with_the_token_that_completes_a_stop_string(in_pieces, monkeypatch):
    monkeypatch.setattr(stop_strings, "PIECE_TOKENS", 3)
    sampler, requests = TorchSampler(make_model(), 4096), [Request([1, 7], seed) for seed in range(40)]
    decoding = Decoding(10, 1.0, (), None, ("a-b", "cc"), letters)

    def blind(pieces, _):
        return sampler.sample(pieces, Decoding(10, 1.0, ()))

    sample = (lambda *given: stop_strings.sample_in_pieces(blind, *given)) if in_pieces else sampler.sample
    completions = sample(requests, decoding)
    for ids, logprobs, reason in completions:
        assert not any(text in letters(ids[:-1]) for text in decoding.stop)
        assert (reason == "stop") == any(text in letters(ids) for text in decoding.stop)
        assert len(ids) == len(logprobs) and (reason == "stop" or len(ids) == 10)
    assert {each.finish_reason for each in completions} == {"stop", "length"}
