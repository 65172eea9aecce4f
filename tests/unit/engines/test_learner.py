import math
import weakref
from dataclasses import replace

import oracle
import pytest
import torch
from models import (
    CPU,
    EOS,
    PADDED_SHAPES,
    SHAPES,
    TREE_SHAPES,
    assert_same_gradient,
    gradient,
    make_episodes,
    make_loss,
    make_model,
)
from torch.utils._python_dispatch import TorchDispatchMode

from grpo_flow.grpo_stages.algorithms.losses import SftLoss
from grpo_flow.grpo_stages.engines.cpu import matmul
from grpo_flow.grpo_stages.engines.models import causal_model
from grpo_flow.grpo_stages.engines.models.digest import weights_digest
from grpo_flow.grpo_stages.engines.options import AdamWOptions
from grpo_flow.grpo_stages.engines.prefix_tree import tree_attention
from grpo_flow.grpo_stages.engines.protocols import Decoding, Episode, Request
from grpo_flow.grpo_stages.engines.sampling.sampler_check import sampled_gap
from grpo_flow.grpo_stages.engines.sampling.torch_sampler import TorchSampler
from grpo_flow.grpo_stages.engines.training.learner import TorchLearner

EPISODES = make_episodes()
TEMPERATURE = 0.6


def learner_gradient(model, loss, budget=1000):
    TorchLearner(model).backward(EPISODES, loss, TEMPERATURE, budget)
    return gradient(model.module)


def loss_for(model):
    return make_loss(EPISODES, model.logprobs(EPISODES, TEMPERATURE, 1000))


def oracle_gradient(module, loss):
    """The oracle's derivatives, pushed back through the model one sequence at a time."""
    logprobs = torch.cat(
        [oracle.token_logprobs(module, *episode[:2], TEMPERATURE) for episode in EPISODES]
    ).cpu()
    columns = [logprobs, loss.old_logprobs, loss.reference_logprobs, loss.sampler_logprobs, loss.advantages]
    tokens = iter(torch.stack(columns, dim=1).tolist())
    outputs = [[next(tokens) for _ in episode.completion_ids] for episode in EPISODES]
    _, derivatives = oracle.grpo([outputs[:4], outputs[4:8], outputs[8:]], loss.clip, loss.kl_coef)
    module.zero_grad()
    logprobs.backward(torch.tensor(derivatives))
    return gradient(module)


@pytest.mark.parametrize("kind", SHAPES)
def test_gradient_matches_the_oracle_on_the_path_that_the_check_picks(kind):
    model = make_model(kind)
    assert (model.obstacle_to_trees is not None) == (kind in PADDED_SHAPES)
    loss = loss_for(model)
    assert_same_gradient(learner_gradient(model, loss), oracle_gradient(model.module, loss))


@pytest.mark.parametrize("kind", TREE_SHAPES)
def test_tree_and_padded_gradients_match(kind):
    tree, padded = make_model(kind), make_model(kind)
    padded.obstacle_to_trees = "the test says so"
    loss = loss_for(tree)
    assert_same_gradient(learner_gradient(tree, loss), learner_gradient(padded, loss))


@pytest.mark.parametrize("kind", ["lfm2", "rwkv"])
def test_a_tree_would_be_wrong_where_the_check_refuses_it(kind):
    model = make_model(kind)
    right = model.logprobs(EPISODES, 1.0, 1000)
    model.obstacle_to_trees = None
    if kind == "lfm2":
        model.module.set_attn_implementation(tree_attention.NAME)
    assert (model.logprobs(EPISODES, 1.0, 1000) - right).abs().max() > 0.01


@pytest.mark.parametrize("kind", ["llama", "mistral"])
@pytest.mark.parametrize("budget", [1, 17, 26])
def test_any_micro_batch_split_gives_the_same_gradient(kind, budget):
    model = make_model(kind)
    loss = loss_for(model)
    assert len(list(model._micro_batches(EPISODES, budget))) > 1
    assert_same_gradient(learner_gradient(model, loss, budget), learner_gradient(model, loss))


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_a_chunked_head_gives_the_same_gradient(kind, monkeypatch):
    model = make_model(kind)
    loss = loss_for(model)
    whole = learner_gradient(model, loss)
    monkeypatch.setattr(causal_model, "LOGITS_PER_CHUNK", 5 * model.head.vocabulary_size)
    assert_same_gradient(learner_gradient(model, loss), whole)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize("block", [1, 5])
def test_attention_in_blocks_gives_the_oracles_gradient(kind, block, monkeypatch):
    monkeypatch.setattr(tree_attention, "MIN_BLOCK", block)
    model = make_model(kind)
    loss = loss_for(model)
    assert_same_gradient(learner_gradient(model, loss), oracle_gradient(model.module, loss))


@pytest.mark.skipif(not matmul.has_onednn("float32"), reason="torch has no oneDNN")
@pytest.mark.parametrize("kind", ["llama", "qwen2", "gemma2", "gpt2"])
@pytest.mark.parametrize("has_avx512", [False, True])
def test_onednn_gives_the_plain_gradient_and_samples(kind, has_avx512, monkeypatch):
    monkeypatch.setattr(matmul, "HAS_AVX512", has_avx512)
    monkeypatch.setattr(matmul, "MIN_WEIGHTS", 1)
    monkeypatch.setattr(matmul, "GRADIENT_ROWS", 7)
    plain, fast = make_model(kind), make_model(kind, replace(CPU, onednn=True))
    assert isinstance(fast.module.lm_head, matmul.OneDnnLinear)
    assert not set(map(type, fast.module.modules())) & set(matmul.REPLACEMENTS)
    for model in (plain, fast):  # Biases start at zero, where leaving one out would not show.
        for name, parameter in model.module.named_parameters():
            if name.endswith(".bias"):
                parameter.data.copy_(torch.linspace(-0.5, 0.5, len(parameter)))
    loss = loss_for(plain)
    assert_same_gradient(learner_gradient(fast, loss, 17), learner_gradient(plain, loss))
    requests = [Request(episode.prompt_ids, seed) for seed, episode in enumerate(EPISODES)]
    for _ in range(2):  # The packed weights must not outlive an update.
        ours, theirs = (
            TorchSampler(model, 100).sample(requests, Decoding(6, 1.0, (EOS,))) for model in (fast, plain)
        )
        assert [each.ids for each in ours] == [each.ids for each in theirs]
        for model in (fast, plain):
            model.module.lm_head.weight.data.mul_(2)
        after = (model.logprobs(EPISODES, 1.0, 1000) for model in (fast, plain))
        torch.testing.assert_close(*after, atol=1e-3, rtol=1e-3)


@pytest.mark.skipif(not matmul.has_onednn("bfloat16"), reason="the processor has no bfloat16")
@pytest.mark.parametrize("kind", ["qwen2", "gpt2"])
def test_in_bfloat16_onednn_changes_only_the_decoding(kind, monkeypatch):
    monkeypatch.setattr(matmul, "MIN_WEIGHTS", 1)
    plain, fast = (make_model(kind, replace(CPU, precision="bfloat16", onednn=on)) for on in (False, True))
    loss = loss_for(plain)
    assert_same_gradient(learner_gradient(fast, loss), learner_gradient(plain, loss), 1e-2)
    requests = [Request(episode.prompt_ids, seed) for seed, episode in enumerate(EPISODES)]
    completions = TorchSampler(fast, 100).sample(requests, Decoding(6, 1.0, (EOS,)))
    assert sampled_gap(plain, requests, completions, 1.0, 100) < 0.03


def test_the_fused_optimizer_steps_as_the_plain_one():
    model, twin = make_model(), make_model()
    learner, loss = TorchLearner(model), loss_for(model)
    settings = AdamWOptions(betas=(0.7, 0.9), weight_decay=0.3, max_grad_norm=0.01)
    plain = torch.optim.AdamW(
        twin.module.parameters(), 1e-2, (0.7, 0.9), weight_decay=0.3, fused=False, foreach=False
    )
    for _ in range(3):
        learner.backward(EPISODES, loss, TEMPERATURE, 1000)
        norm = gradient(model.module).norm()
        for ours, theirs in zip(model.module.parameters(), twin.module.parameters(), strict=True):
            theirs.grad = ours.grad * 0.01 / norm
        assert learner.step(settings, 1e-2) == pytest.approx(norm.item(), rel=1e-4)
        assert norm > 0.01
        plain.step()
        torch.testing.assert_close(model.module.state_dict(), twin.module.state_dict(), atol=1e-5, rtol=1e-5)


def test_in_bfloat16_a_tree_gives_the_padded_gradient():
    tree, padded = (make_model("llama", replace(CPU, precision="bfloat16")) for _ in range(2))
    padded.obstacle_to_trees = "this test wants rows"
    loss = SftLoss(loss_for(tree).weights)
    ours, theirs = (learner_gradient(model, loss) for model in (tree, padded))
    assert (ours - theirs).norm() < 0.05 * theirs.norm()


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma2"])
def test_activation_checkpointing_recomputes_and_changes_no_bit(kind):
    plain, recomputing = make_model(kind), make_model(kind, replace(CPU, activation_checkpointing=True))
    loss, calls = loss_for(plain), []
    loss_for(recomputing)
    mlp = next(module for name, module in recomputing.module.named_modules() if name.endswith(".mlp"))
    mlp.register_forward_pre_hook(lambda _, arguments: calls.append(arguments[0].shape[1]))
    assert torch.equal(learner_gradient(recomputing, loss), learner_gradient(plain, loss))
    assert sum(length > 1 for length in calls) == 2


@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_eos_gets_gradient_when_it_is_also_the_padding(kind):
    model = make_model(kind)
    assert model.module.config.pad_token_id == EOS
    episodes, learner = [Episode([1, 9], [EOS]), Episode([1, 9], [5, 6, 7])], TorchLearner(model)
    only_eos = SftLoss(torch.tensor([1.0, 0, 0, 0]))
    before = learner.backward(episodes, only_eos, 1.0, 100)[0]
    learner.step(AdamWOptions(), 1e-3)
    assert model.logprobs(episodes, 1.0, 100)[0] > before


@pytest.mark.parametrize(
    ("kind", "dropout"), [("gpt2", {"resid_pdrop": 0.5}), ("llama", {"attention_dropout": 0.5})]
)
def test_the_first_kl_is_zero_with_dropout_in_the_config(kind, dropout):
    policy, reference = make_model(kind, **dropout), make_model(kind, **dropout)
    loss = replace(loss_for(policy), reference_logprobs=reference.logprobs(EPISODES, TEMPERATURE, 30))
    assert loss.metrics(TorchLearner(policy).backward(EPISODES, loss, TEMPERATURE, 1000))["kl"] < 1e-8


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_gradient_that_is_not_finite_never_reaches_the_weights(poison):
    model, twin = make_model(), make_model()
    learner, untouched, loss = TorchLearner(model), TorchLearner(twin), loss_for(model)
    learner.backward(EPISODES, SftLoss(loss.weights * poison), 1.0, 1000)
    assert not math.isfinite(learner.step(AdamWOptions(), 1e-3))
    for each in (learner, untouched):  # Nor the optimizer's state.
        each.backward(EPISODES, loss, TEMPERATURE, 1000)
        each.step(AdamWOptions(), 1e-3)
    assert learner.weights_digest() == untouched.weights_digest()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_small_updates_accumulate_under_bfloat16(device):
    model = make_model(
        compute=replace(CPU, device=torch.device(device), precision="bfloat16", deterministic=False)
    )
    learner, loss, dtypes = TorchLearner(model), SftLoss(loss_for(model).weights), set()
    layer = model.module.model.layers[0].mlp.up_proj
    layer.register_forward_hook(lambda *arguments: dtypes.add(arguments[2].dtype))
    before = layer.weight.detach().clone()
    for _ in range(20):
        learner.backward(EPISODES, loss, 1.0, 1000)
        learner.step(AdamWOptions(), 1e-6)
    assert dtypes == {torch.bfloat16}
    assert (layer.weight - before).abs().median().item() == pytest.approx(20e-6, rel=0.1)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_gradient_and_digest_on_a_gpu_are_those_of_the_cpu(kind):
    cpu, gpu = (
        make_model(kind),
        make_model(kind, replace(CPU, device=torch.device("cuda"), deterministic=False)),
    )
    assert weights_digest(gpu.module) == weights_digest(cpu.module)
    assert_same_gradient(learner_gradient(gpu, loss_for(cpu)), learner_gradient(cpu, loss_for(cpu)), 1e-3)


class LiveLogits(TorchDispatchMode):
    """The most rows of vocabulary width that are alive at once, in forward and backward."""

    def __init__(self, vocabulary):
        super().__init__()
        self.vocabulary, self.rows, self.peak = vocabulary, {}, 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **(keywords or {}))
        is_logits = isinstance(result, torch.Tensor) and result.ndim and result.shape[-1] == self.vocabulary
        if is_logits and not function.is_view:
            storage = result.untyped_storage()
            self.rows[id(storage)] = result.numel() // self.vocabulary
            weakref.finalize(storage, self.rows.pop, id(storage), None)
            self.peak = max(self.peak, sum(self.rows.values()))
        return result


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_logits_are_never_held_for_a_whole_batch(kind, monkeypatch):
    model = make_model(kind, vocab_size=1009)
    episodes = [Episode([1], list(range(start, start + 100))) for start in range(3, 7)]

    def peak_rows():
        with LiveLogits(1009) as live:
            TorchLearner(model).backward(episodes, SftLoss(torch.ones(400)), 1.0, 1000)
        return live.peak

    assert peak_rows() >= 400  # The measure does see them when one chunk takes all.
    monkeypatch.setattr(causal_model, "LOGITS_PER_CHUNK", 10 * 1009)
    assert peak_rows() <= 100


def test_the_digest_sees_one_bit_a_swap_and_a_sign():
    module = make_model().module
    weight, digests = module.model.layers[1].mlp.up_proj.weight.data, [weights_digest(module)]
    assert weights_digest(make_model().module) == digests[0]
    for change in (
        lambda: weight.view(torch.int32)[3, 5].bitwise_xor_(1),
        lambda: weight.copy_(weight.flip(0)),
        lambda: weight.copy_(weight.flip(1)),
        weight.neg_,
    ):
        change()
        digests.append(weights_digest(module))
    assert len(set(digests)) == 5
