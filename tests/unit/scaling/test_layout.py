"""Where workers go, and what is refused before Ray starts."""

import pytest
import transformers

from grpo_flow.flows.api import check, train
from grpo_flow.grpo_stages.config.loading import load_config
from grpo_flow.grpo_stages.config.runtime import Runtime
from grpo_flow.grpo_stages.operations.estimate import estimate, memory_warnings
from grpo_flow.grpo_stages.scaling import cluster
from grpo_flow.grpo_stages.scaling.layout import layout_of, weight_routes
from grpo_flow.storage import UserError


def runtime(ranks, sampling, *more):
    return Runtime.of(load_config("tiny", [f"learner.processes={ranks}", f"sampling={{{sampling}}}", *more]))


@pytest.mark.parametrize(
    ("ranks", "sampling", "layout"),
    [
        (2, "", ([1, 1], [0, 1], [0, 1])),
        (2, "replicas: 1, devices: own", ([1, 1, 1], [0, 1], [2])),
        (1, "replicas: 2", ([1, 1, 1], [0], [1, 2])),
        (4, "vllm: {tensor_parallel_size: 2}", ([2, 2], [0, 0, 1, 1], [0, 1])),
        (3, "vllm: {tensor_parallel_size: 2}", ([1, 1, 1, 2], [0, 1, 2], [3])),
    ],
)
def test_samplers_share_the_learners_devices_where_they_fit(ranks, sampling, layout):
    assert runtime(ranks, sampling).uses_ray
    assert layout_of(runtime(ranks, sampling)) == layout


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((2, "replicas: 3, devices: shared"), "sampling.devices=own"),
        ((2, "engine: torch, vllm: {tensor_parallel_size: 2}"), "no tensor parallelism"),
        ((2, "", "learner.offload=true"), "learner.offload"),
        ((0, ""), "learner.processes"),
    ],
)
def test_a_layout_that_cannot_be_is_refused(arguments, words):
    with pytest.raises(UserError, match=words):
        runtime(*arguments)


def test_reading_a_run_never_joins_the_cluster_that_it_names():
    recorded = runtime(4, "replicas: 2", "ray.address=127.0.0.1:1")
    assert not recorded.for_reading(None).uses_ray
    assert recorded.for_reading(1).uses_ray
    assert cluster.address_of(recorded.for_reading(4)) is None


@pytest.mark.parametrize("address", ["127.0.0.1", "127.0.0.1:99999", "ray://127.0.0.1:10001"])
def test_check_warns_of_a_malformed_address(address):
    (warning,) = check("tiny", [f"ray.address={address}"])["warnings"]
    assert "is not the address of a Ray cluster" in warning


def test_without_ray_the_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(cluster, "find_spec", lambda _: None)
    with pytest.raises(UserError, match=r"\.\[ray\]"):
        train("tiny", tmp_path, ["learner.processes=2"], direct=True)


def test_the_papers_set_up_fits_eight_gpus_of_80_gb_and_not_two():
    shape = transformers.LlamaConfig(
        vocab_size=102400,
        hidden_size=4096,
        intermediate_size=11008,
        num_hidden_layers=30,
        tie_word_embeddings=False,
    )

    def needs(*overrides):
        return estimate(load_config("deepseekmath", overrides), {"policy": shape, "reward_model": shape}, 256)

    # In billions of weights. A frozen model holds its matrices in two bytes, and its embeddings in four.
    embeddings, matrices = 102400 * 4096 / 1e9, 30 * (4 * 4096**2 + 3 * 4096 * 11008) / 1e9
    expected = {
        "policy_and_optimizer": 12 * (matrices + 2 * embeddings) / 8,
        "reference": (2 * (matrices + embeddings) + 4 * embeddings) / 8,
        "reward_models": (2 * matrices + 4 * embeddings) / 8,
    }
    result = needs()
    assert {key: result["memory_gb"][key] for key in expected} == pytest.approx(expected, abs=0.01)
    assert result["sampling_gb"]["models"] == pytest.approx(sum(expected.values()), abs=0.01)
    assert max(result["memory_gb"]["total"], result["sampling_gb"]["total"]) < 0.9 * result["gpu_gb"]
    assert not list(memory_warnings(result))
    assert "more learner.processes" in next(
        memory_warnings(needs("learner.processes=2", "sampling.replicas=2"))
    )


@pytest.mark.parametrize(
    ("ranks", "sampling"),
    [
        (1, "replicas: 1"),
        (8, ""),
        (2, "replicas: 1"),
        (2, "replicas: 3"),
        (4, "vllm: {tensor_parallel_size: 2}"),
    ],
)
def test_weights_reach_every_sampler_with_no_two_of_an_nccl_group_on_one_gpu(ranks, sampling):
    settings = runtime(ranks, sampling)
    senders, samplers = weight_routes(settings)
    receivers = [member for sampler in samplers for member in sampler]
    assert len(receivers) == settings.samplers * settings.vllm.tensor_parallel_size
    first_gpu = 0 if settings.shares_devices else ranks  # Rank n is on GPU n.
    for rank, sender in senders.items():
        group = {gpu: each for gpu, each in enumerate(receivers, first_gpu) if each.group == rank}
        assert sorted(each.place for each in [sender, *group.values()]) == list(range(sender.size))
        assert (rank in group) == sender.shares_device == (ranks == 1)
    assert {each.group for each in receivers} == senders.keys() <= set(range(ranks))
