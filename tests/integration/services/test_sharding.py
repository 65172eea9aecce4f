"""FSDP2 on two real processes over gloo, against the same work in one process. Ray has no part in these."""

import json
import multiprocessing
from concurrent.futures import FIRST_EXCEPTION, ProcessPoolExecutor, ThreadPoolExecutor, wait
from dataclasses import replace

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from models import CPU, VOCABULARY, assert_same_gradient, make_episodes, make_loss, make_module
from safetensors.torch import load_file

from grpo_flow.grpo_stages.config.loading import load_config
from grpo_flow.grpo_stages.config.runtime import Runtime
from grpo_flow.grpo_stages.engines.cpu import matmul
from grpo_flow.grpo_stages.engines.devices.ranks import balance_groups, own_part, whole
from grpo_flow.grpo_stages.engines.models.adapters import trainable
from grpo_flow.grpo_stages.engines.models.loading import ModelSource
from grpo_flow.grpo_stages.engines.models.scratch_model import make_tokenizer
from grpo_flow.grpo_stages.engines.options import AdamWOptions, LoraOptions
from grpo_flow.grpo_stages.engines.protocols import Example
from grpo_flow.grpo_stages.engines.specs import PolicySpec, RewardModelSpec
from grpo_flow.grpo_stages.engines.training import checkpoints
from grpo_flow.grpo_stages.engines.training.learner import TorchLearner
from grpo_flow.grpo_stages.scaling import rank as rank_module
from grpo_flow.grpo_stages.scaling.broadcast import Channel, GroupAddress
from grpo_flow.grpo_stages.scaling.layout import Member
from grpo_flow.grpo_stages.scaling.rank import Rank
from grpo_flow.grpo_stages.scaling.sharding import shard

UNEVEN = [*make_episodes(1, 9, seed=1), *make_episodes(2, 2, seed=2)]
ONE_GROUP = make_episodes(1, 5)  # The second rank gets none.
BUDGET = 17
rank = None  # In a worker.


def become_rank(number, rendezvous):
    global rank
    rank = Rank(number, Runtime.of(load_config("tiny", ["learner={processes: 2, device: cpu}"])))
    rank.join(rendezvous)


class Pair:
    def __init__(self, folders):
        self.folders, self.pools = folders, []

    def start(self):
        self.pools = [ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) for _ in range(2)]
        rendezvous = self.folders.mktemp("ranks") / "store"
        for future in [
            pool.submit(become_rank, number, rendezvous) for number, pool in enumerate(self.pools)
        ]:
            future.result(180)

    def __call__(self, function, *arguments):
        if not self.pools:
            self.start()
        futures = [pool.submit(function, *arguments) for pool in self.pools]
        done, waiting = wait(futures, 180, FIRST_EXCEPTION)
        if waiting or any(future.exception() for future in done):
            self.stop()
        results = {future: future.result() for future in done}
        assert not waiting, "a rank hangs"
        return [results[future] for future in futures]

    def stop(self):
        for pool in self.pools:
            for process in pool._processes.values():
                process.kill()
        self.pools = []


@pytest.fixture(scope="module")
def on_both(tmp_path_factory):
    pair = Pair(tmp_path_factory)
    yield pair
    pair.stop()


def stored(folder, kind="llama", **fields):
    make_module(kind).save_pretrained(folder / "model")
    return PolicySpec(ModelSource(str(folder / "model")), **fields)


def build(spec, compute=CPU):
    return spec.build(compute) if rank is None else shard(spec.build, compute, rank._mesh)


def trained(spec, steps=1, optimizer=None, compute=CPU):
    """A step makes LoRA's second matrices, and the critic's head, other than zero."""
    model = build(spec, compute)
    learner = TorchLearner(model, optimizer)
    for _ in range(steps):
        learner.backward(UNEVEN, make_loss(UNEVEN, learner.logprobs(UNEVEN, 1.0, BUDGET)), 1.0, BUDGET)
        learner.step(AdamWOptions(), 1e-3)
    return model, learner


def flat(tensors):
    return torch.cat([whole(tensor.detach()).flatten() for tensor in tensors])


def gradient_of(spec, episodes, steps=0, compute=CPU):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(matmul, "MIN_WEIGHTS", 1)
        patch.setattr(matmul, "GRADIENT_ROWS", 7)
        model, learner = trained(spec, steps, compute=compute)
        loss = make_loss(episodes, learner.logprobs(episodes, 0.6, BUDGET))
        logprobs = learner.backward(episodes, loss, 0.6, BUDGET)
    gradient = flat(each.grad for each in model.module.parameters() if each.grad is not None)
    return logprobs, gradient, learner.step(AdamWOptions(), 0.0)


def assert_one_ranks_gradient(on_both, *arguments, tolerance=1e-4):
    expected = gradient_of(*arguments)
    for logprobs, gradient, norm in on_both(gradient_of, *arguments):
        assert_same_gradient(logprobs, expected[0], tolerance)
        assert_same_gradient(gradient, expected[1], tolerance)
        assert norm == pytest.approx(expected[2], rel=tolerance)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "granite", "mixtral", "gemma2", "mamba"])
@pytest.mark.parametrize("episodes", [UNEVEN, ONE_GROUP], ids=["uneven", "one group"])
def test_two_ranks_give_the_gradient_of_one(kind, episodes, on_both, tmp_path):
    assert_one_ranks_gradient(on_both, stored(tmp_path, kind), episodes)


@pytest.mark.parametrize(
    "fields",
    [{"lora": LoraOptions(rank=3)}, {"is_critic": True}, {"lora": LoraOptions(rank=3), "is_critic": True}],
    ids=str,
)
def test_so_do_adapters_and_a_critic(fields, on_both, tmp_path):
    assert_one_ranks_gradient(on_both, stored(tmp_path, "qwen2", **fields), ONE_GROUP, 1, tolerance=1e-3)


@pytest.mark.parametrize(
    ("changes", "tolerance"),
    [
        ({"activation_checkpointing": True, "onednn": matmul.has_onednn("float32")}, 1e-4),
        ({"precision": "bfloat16"}, 0.05),
    ],
    ids=str,
)
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_so_do_the_other_ways_to_compute(kind, changes, tolerance, on_both, tmp_path):
    compute = replace(CPU, **changes)
    assert_one_ranks_gradient(on_both, stored(tmp_path, kind), UNEVEN, 0, compute, tolerance=tolerance)


def test_a_config_that_asks_for_hooks_still_shards(on_both, tmp_path):
    spec, file = stored(tmp_path, "mixtral"), tmp_path / "model/config.json"
    extras = dict.fromkeys(("output_router_logits", "output_hidden_states", "gradient_checkpointing"), True)
    file.write_text(json.dumps(json.loads(file.read_text()) | extras))
    assert_one_ranks_gradient(on_both, spec, UNEVEN)


def holdings(spec):
    model, learner = trained(spec, 2)
    model.logprobs(UNEVEN, 1.0, BUDGET)  # A pass without a gradient must not leave anything whole.
    module, states = model.module, learner._optimizer.state.values()
    moments = [state[name] for state in states for name in ("exp_avg", "exp_avg_sq")]
    return (
        module.lm_head.weight is module.model.embed_tokens.weight,
        sum(own_part(each).untyped_storage().nbytes() for each in module.parameters()),
        sum(own_part(each).untyped_storage().nbytes() for each in moments),
    )


def test_each_rank_holds_half_and_a_tied_head_stays_tied(on_both, tmp_path):
    spec = stored(tmp_path)
    _, *alone = holdings(spec)
    for is_tied, *held in on_both(holdings, spec):
        assert is_tied
        assert held == [size // 2 for size in alone]


def state_of(model, learner):
    states = [learner._optimizer.state.get(each, {}) for each in trainable(model.module).values()]
    return learner.weights_digest(), flat(state[name] for state in states for name in sorted(state)).tolist()


def train_and_save(spec, folder, file_bytes):
    model, learner = trained(spec, 2)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(checkpoints, "FILE_BYTES", file_bytes)
        learner.save_weights(folder / "weights")
        learner.save_optimizer(folder)
    return state_of(model, learner)


def load_state(spec, optimizer):
    return state_of(*trained(spec, 0, optimizer))


@pytest.mark.parametrize(
    ("kind", "is_critic", "file_bytes"),
    [("llama", False, 2**30), ("mixtral", False, 2**15), ("qwen2", True, 2**15)],
)
@pytest.mark.parametrize("is_saved_by_two", [True, False])
def test_a_checkpoint_opens_on_any_number_of_ranks(
    kind, is_critic, file_bytes, is_saved_by_two, on_both, tmp_path
):
    spec, folder = stored(tmp_path, kind, is_critic=is_critic), tmp_path / "checkpoint"
    folder.mkdir()
    arguments = (spec, folder, file_bytes)
    saved = on_both(train_and_save, *arguments)[0] if is_saved_by_two else train_and_save(*arguments)
    assert {file.suffix for file in folder.rglob("*") if file.is_file()} <= {".safetensors", ".json"}
    weights, optimizer = (
        folder / "weights",
        folder / ("optimizer" if is_saved_by_two else "optimizer.safetensors"),
    )
    if is_critic:
        spec = spec._replace(trained_critic=weights)
    else:
        names = {name for file in weights.glob("*.safetensors") for name in load_file(file)}
        assert names == set(load_file(tmp_path / "model/model.safetensors"))
        spec = PolicySpec(ModelSource(str(weights)))
    assert [load_state(spec, optimizer), *on_both(load_state, spec, optimizer)] == [saved] * 3


def test_equal_state_is_saved_as_equal_bytes(on_both, tmp_path):
    spec, contents = stored(tmp_path), []
    for folder in (tmp_path / "first", tmp_path / "second"):
        folder.mkdir()
        on_both(train_and_save, spec, folder, 2**14)
        contents.append({file.name: file.read_bytes() for file in folder.glob("*/*")})
    assert len(contents[0]) > 10 and contents[0] == contents[1]


def streamed(spec, engine, folder):
    """Rank 1 stands in for a sampler too, on a thread of its own."""
    model, learner = trained(spec)
    learner.save_weights(folder / "trained")
    group_addresses = [GroupAddress(folder / "rendezvous", Member(0, place, 2)) for place in range(2)]
    pieces, send = [], Channel.send
    with ThreadPoolExecutor(1) as sampler, pytest.MonkeyPatch.context() as patch:
        patch.setattr(rank_module, "PIECE_BYTES", 2**14)
        patch.setattr(Channel, "send", lambda self, piece: (pieces.append(piece), send(self, piece)))
        receiving = sampler.submit(
            lambda: rank._rank and dict(Channel(group_addresses[1], CPU.device).receive())
        )
        rank.connect({0: group_addresses[0]})
        rank.send_weights(model, engine)
    return [[each.nbytes for each in piece.values()] for piece in pieces], receiving.result()


@pytest.mark.parametrize(
    ("kind", "lora"), [("mixtral", None), ("llama", LoraOptions(rank=3)), ("mixtral", LoraOptions(rank=3))]
)
@pytest.mark.parametrize("engine", ["torch", "vllm"])
def test_weights_leave_in_bounded_pieces_that_add_up_to_the_model(kind, lora, engine, on_both, tmp_path):
    spec, folder = stored(tmp_path, kind, lora=lora), tmp_path / "trained"
    (pieces, _), (unsent, received) = on_both(streamed, spec, engine, tmp_path)
    assert len(pieces) > 3 and not unsent
    assert all(len(piece) == 1 or sum(piece) <= 2**14 for piece in pieces)
    alone = build(spec._replace(trained_adapters=folder) if lora else PolicySpec(ModelSource(str(folder))))
    expected = dict(alone.named_weights() if engine == "vllm" else alone.merged_weights())
    torch.testing.assert_close(received, expected)


def frozen_holdings(spec):
    half = replace(CPU, precision="bfloat16")
    model, policy = build(spec._replace(is_frozen=True), half), trained(spec, compute=half)[0]
    model.take_weights_of(policy)
    gap = model.logprobs(UNEVEN, 1.0, BUDGET) - policy.logprobs(UNEVEN, 1.0, BUDGET)
    return sum(own_part(each).nbytes for each in model.module.parameters()), gap.abs().max().item()


@pytest.mark.parametrize("lora", [None, LoraOptions(rank=3)])
def test_ranks_hold_frozen_weights_in_bfloat16(lora, on_both, tmp_path):
    spec = stored(tmp_path, "qwen2", lora=lora)
    in_float32 = sum(each.nbytes for each in build(spec).module.parameters())
    for size, gap in on_both(frozen_holdings, spec):
        assert size < 0.7 * in_float32 / 2
        assert gap == 0


def fit_and_score(spec, folder):
    model, outputs = build(spec), [(*prompt, *output) for prompt, output, _ in UNEVEN]
    batches = [
        [Example(*outputs[index : index + 1], index % 2) for index in range(size)] for size in (13, 1, 6)
    ]
    steps = model.fit(batches, 1e-3, 30)
    model.save(folder)
    return torch.tensor(steps), torch.tensor(model.score(outputs, 30) + model.score(outputs[:1], 30))


@pytest.mark.parametrize("kind", ["llama", "bert"])
def test_a_sharded_reward_model_trains_and_scores_as_a_whole_one(kind, on_both, tmp_path):
    source = stored(tmp_path).source
    if kind == "bert":
        shape = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
        config = transformers.BertConfig(vocab_size=VOCABULARY, initializer_range=0.15, **shape)
        transformers.BertModel(config).save_pretrained(source.name)
    make_tokenizer().save_pretrained(tmp_path / "tokenizer")
    spec = RewardModelSpec(source, ModelSource(str(tmp_path / "tokenizer")))
    expected = fit_and_score(spec, tmp_path / "one")
    for results in on_both(fit_and_score, spec, tmp_path / "two"):
        for actual, wanted in zip(results, expected, strict=True):
            assert_same_gradient(actual, wanted, 1e-3)
    loaded = spec._replace(source=ModelSource(str(tmp_path / "two"))).build(CPU)
    outputs = [(*prompt, *output) for prompt, output, _ in UNEVEN]
    assert_same_gradient(torch.tensor(loaded.score(outputs, 30)), expected[1][:-1], 1e-3)


@given(st.lists(st.tuples(st.integers(0, 6), st.integers(1, 50)), max_size=30), st.integers(1, 4))
def test_groups_stay_whole_and_no_rank_is_a_group_ahead(outputs, count):
    prompts, lengths = [[group] for group, _ in outputs], [length for _, length in outputs]
    shares = balance_groups(prompts, lengths, count)
    assert sorted(index for share in shares for index in share) == list(range(len(outputs)))
    groups = [{outputs[index][0] for index in share} for share in shares]
    assert sum(map(len, groups)) == len(set().union(*groups))
    costs = {group: 1 + sum(n for own, n in outputs if own == group) for group, _ in outputs}
    loads = [sum(costs[group] for group in own) for own in groups]
    assert max(loads) - min(loads) <= max(costs.values(), default=0)
