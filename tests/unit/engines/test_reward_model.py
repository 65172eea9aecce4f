import math

import pytest
import torch
import transformers
from models import CPU, make_module
from round_memory import peaks

from grpo_flow.grpo_stages.engines.models.loading import ModelSource, load_score_model, load_tokenizer
from grpo_flow.grpo_stages.engines.models.scratch_model import make_tokenizer
from grpo_flow.grpo_stages.engines.protocols import Example
from grpo_flow.grpo_stages.engines.training.reward_model import RewardModel

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def causal_reward_model(kind="llama"):
    tokenizer = make_tokenizer()
    assert tokenizer.pad_token_id == tokenizer.eos_token_id == 0
    config = make_module(kind, vocab_size=len(tokenizer), pad_token_id=0, eos_token_id=0, num_labels=1).config
    module = transformers.AutoModelForSequenceClassification.from_config(config)
    return RewardModel(module, tokenizer, CPU), module


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize("takes_trees", [True, False])
def test_the_score_is_at_the_last_token_whatever_the_batch_with_pad_as_eos(kind, takes_trees):
    model, module = causal_reward_model(kind)
    model.takes_trees = takes_trees
    sequences = [(5, 6, 0), (5, 6), (7, 0, 9, 9, 9, 1), (8, 0, 0), (2,)]
    hidden = [module.base_model(torch.tensor([ids])).last_hidden_state[0, -1] for ids in sequences]
    expected = module.score(torch.stack(hidden))[:, 0].tolist()
    for budget in (1, 8, 100):
        assert model.score(sequences, budget) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("pairwise", [True, False])
def test_training_is_the_same_for_any_micro_batch_split(pairwise):
    batch = [Example((5, *[6] * n), n % 2 == 0, (5, *[7] * (9 - n)) if pairwise else None) for n in range(6)]
    whole, split = (causal_reward_model()[0].fit([batch] * 3, 1e-3, budget) for budget in (1000, 20))
    torch.testing.assert_close(torch.tensor(whole), torch.tensor(split), atol=1e-4, rtol=1e-4)
    assert whole[-1][0] < whole[0][0]


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_causal_model_trains_on_trees_as_on_padded_rows(kind):
    batch = [Example((5, 9, *[6] * n), True, (5, 9, 6, *[7] * (9 - n))) for n in range(6)]
    tree, padded = (causal_reward_model(kind)[0] for _ in range(2))
    assert tree.takes_trees
    padded.takes_trees = False
    steps = [torch.tensor(model.fit([batch] * 3, 1e-3, 1000)) for model in (tree, padded)]
    torch.testing.assert_close(*steps, atol=1e-4, rtol=1e-4)


def test_a_pretrained_encoder_starts_at_zero_learns_and_ignores_padding():
    source = ModelSource(MINILM)
    model = RewardModel(load_score_model(source, 0), load_tokenizer(source), CPU)

    def pair(n):
        return [
            model.encoder.encode(f"What is {n} + 1?", text, 64)
            for text in (f"It is {n + 1}.", "Well, let me see" * n)
        ]

    assert model.score(pair(9), 100) == [0.0, 0.0]
    steps = model.fit([[Example(pair(n)[0], True, pair(n)[1]) for n in (1, 2, 3)]] * 4, 1e-4, 512)
    assert steps[0][0] == pytest.approx(math.log(2))
    right, wrong = model.score(pair(9), 1000)
    assert right > wrong
    assert model.score(pair(9), 1) == pytest.approx([right, wrong], abs=1e-5)
    assert model.encoder.encode("2 [SEP] 2", "4", 64).count(load_tokenizer(source).sep_token_id) == 2


def test_memory_is_flat_in_the_rounds_length(tmp_path, monkeypatch):
    monkeypatch.setattr("grpo_flow.storage.artifact.STREAMED_ROWS", 32)
    short, long = (peaks(steps, tmp_path, 300) for steps in (2, 8))
    assert all(long[stage] < 1.3 * short[stage] for stage in short), (short, long)


def test_the_head_has_its_own_rate_and_both_rates_fall(monkeypatch):
    model, rates = causal_reward_model()[0], []

    def note(optimizer, _):
        rates.append({id(each): group["lr"] for group in optimizer.param_groups for each in group["params"]})
        return 0.0

    monkeypatch.setattr("grpo_flow.grpo_stages.engines.training.reward_model.clipped_step", note)
    model.fit([[Example((1, 2, 3), 1.0)]] * 4, 1e-3, 100, decay_steps=4, head_factor=10)
    head, body = model.module.score.weight, model.module.model.norm.weight
    assert [each[id(body)] for each in rates] == pytest.approx([1e-3, 7.5e-4, 5e-4, 2.5e-4])
    assert [each[id(head)] for each in rates] == pytest.approx([1e-2, 7.5e-3, 5e-3, 2.5e-3])
