import os
import tempfile
from dataclasses import replace

import psutil
import pytest
import torch
from models import CPU, make_episodes, make_loss, make_model
from runs import ids, train_until

from grpo_flow.flows.api import train
from grpo_flow.grpo_stages.engines.options import AdamWOptions
from grpo_flow.grpo_stages.engines.training.learner import TorchLearner
from grpo_flow.storage import UserError

EPISODES = make_episodes()


def shelves():
    """The sizes of the mapped temporary files, and how much of them is in this process's memory."""
    maps = [each for each in psutil.Process().memory_maps() if each.path.startswith(f"{tempfile.tempdir}/")]
    return sum(each.size for each in maps), sum(each.rss for each in maps)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_offloading_changes_no_bit_and_leaves_nothing_on_the_device(device, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    compute = replace(CPU, device=torch.device(device))
    reference, plain = make_model(compute=compute), TorchLearner(make_model(compute=compute))
    lean = TorchLearner(make_model(compute=replace(compute, offload=True)))
    expected = reference.logprobs(EPISODES, 1.0, 30)
    reference.offload()
    for _ in range(3):
        assert torch.equal(reference.logprobs(EPISODES, 1.0, 30), expected)
        for learner in (plain, lean):
            learner.backward(EPISODES, make_loss(EPISODES, expected), 1.0, 30)
            learner.step(AdamWOptions(weight_decay=0.1, max_grad_norm=0.01), 1e-3)
    assert lean.weights_digest() == plain.weights_digest() != TorchLearner(make_model()).weights_digest()
    if device == "cpu":
        size, resident = shelves()
        assert size >= 3 * sum(parameter.nbytes for parameter in reference.module.parameters())
        assert resident < size / 4  # The kernel maps some neighbours of a page that is read.
        assert os.listdir(tmp_path) == []  # noqa: PTH208
    else:
        assert all(parameter.is_cpu for parameter in reference.module.parameters())


@pytest.mark.parametrize("method", ["ppo", "dpo"])
def test_a_run_may_turn_it_on_when_it_resumes(method, small, tmp_path):
    settings = [*small, f"algorithm.name={method}"]
    train("tiny", tmp_path / "plain", settings, direct=True)
    train_until("round-001/step-0003/update", tmp_path / "lean", settings)
    train("tiny", tmp_path / "lean", [*settings, "learner.offload=true"], direct=True)
    assert ids(tmp_path / "lean") == ids(tmp_path / "plain")


def test_a_temporary_folder_without_room_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "gone"))
    with pytest.raises(UserError, match="Set TMPDIR"):
        make_model().offload()
