"""Reruns, forks and pruning."""

import json
import shutil

import pandas as pd
import pytest
import torch
from forgery import edit, forge
from runs import ids, manifest, snapshot, stopping_before, table, train_until

from grpo_flow.flows.api import advance, audit, export, fork, prune, rerun, train
from grpo_flow.grpo_stages.engines import specs
from grpo_flow.storage import UserError, open_run, read_status
from grpo_flow.storage.address import Address
from grpo_flow.storage.altering import supersede
from grpo_flow.storage.errors import DamagedRunError
from grpo_flow.storage.run_folder import RunFolder

STEP = "round-002/step-0003"
EVERY_STAGE = [
    *(
        f"round-000/{stage}"
        for stage in ("model", "prompts", "sft", "reward_data", "reward_train", "evaluate")
    ),
    *(f"{STEP}/{stage}" for stage in ("sample", "score", "logprobs", "advantage", "update")),
    *(
        f"round-002/{stage}"
        for stage in ("checkpoint", "reward_data", "reward_train", "reset_reference", "evaluate")
    ),
]


@pytest.fixture(scope="module")
def small_run(tmp_path_factory, small):
    run = tmp_path_factory.mktemp("small") / "run"
    train("tiny", run, [*small, "rounds=3"], direct=True)
    return run


@pytest.fixture
def parent(small_run, tmp_path):
    return shutil.copytree(small_run, tmp_path / "parent")


def digest(run):
    return read_status(run).weights_digest


@pytest.mark.parametrize("address", EVERY_STAGE)
def test_an_unchanged_rerun_is_identical_and_leaves_the_parent_alone(address, tiny_run, tmp_path):
    before = snapshot(tiny_run)
    assert rerun(tiny_run, address, tmp_path / "again", direct=True).identical
    assert ids(tmp_path / "again") == {address: ids(tiny_run)[address]}
    for file in (tiny_run / address).glob("*.parquet"):
        pd.testing.assert_frame_equal(
            pd.read_parquet(tmp_path / "again" / address / file.name), pd.read_parquet(file)
        )
    assert snapshot(tiny_run) == before
    assert audit(tmp_path / "again").sound


def test_a_rerun_with_other_settings_shows_the_difference_and_loads_no_policy(
    tiny_run, tmp_path, cli, monkeypatch
):
    monkeypatch.setattr(specs, "load_causal_model", lambda _: pytest.fail("loaded a policy"))
    rerun(tiny_run, f"{STEP}/advantage", tmp_path / "advantage", direct=True)
    command = (
        "rerun",
        tiny_run,
        f"{STEP}/score",
        "--into",
        tmp_path / "new",
        "--direct",
        "--set",
        "rewards.0.weight=3",
    )
    code, output, _ = cli(*command)
    old, new = (table(run, f"{STEP}/score/scores") for run in (tiny_run, tmp_path / "new"))
    assert (new.reward - old.reward).tolist() == pytest.approx((2 * old.math_answer).tolist())
    assert code == 0
    assert "rewards.0.weight: 1.0 -> 3.0" in output
    assert f"reward: {old.correct.sum()} of 64 rows differ, by up to 2" in output
    assert json.loads(cli(*command, "--json")[1])["identical"] is False


@pytest.mark.parametrize("at", ["round-000/model", "round-002/step-0002/score", "round-001/checkpoint"])
def test_an_unchanged_fork_repeats_the_run_and_copies_nothing(at, small_run, tmp_path):
    before = snapshot(small_run)
    fork(small_run, at, tmp_path / "fork", direct=True)
    order = [str(address) for address in RunFolder(small_run).addresses()]
    assert ids(tmp_path / "fork") == {
        address: ids(small_run)[address] for address in order[order.index(at) :]
    }
    assert snapshot(small_run) == before
    assert len(open_run(tmp_path / "fork").steps()) == 9


def test_a_fork_of_a_fork_resumes_and_moves_with_its_parents(parent, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    fork(
        parent, "round-002/step-0001/sample", first, ["optimizer.learning_rate=1e-3", "rounds=2"], direct=True
    )
    changes = ["reward_model=null", "rewards=[{kind: math_answer}]", "sampling.max_new_tokens=40", "rounds=3"]
    with stopping_before("round-003/step-0002/update"):
        fork(first, "round-003/step-0001/sample", second, changes, direct=True)
    with pytest.raises(UserError, match="seed"):
        fork(first, "round-003/step-0001/sample", second, [*changes, "seed=4"], direct=True)
    assert fork(first, "round-003/step-0001/sample", second, changes, direct=True).state == "finished"
    assert open_run(second).steps().learning_rate.tolist() == [2e-4] * 3 + [1e-3] * 6

    (moved := tmp_path / "moved").mkdir()
    for run in (parent, first, second):
        run.rename(moved / run.name)
    assert audit(moved / "second", recompute=True).sound
    shutil.rmtree(moved / "parent")
    with pytest.raises(DamagedRunError, match="was forked from"):
        advance(moved / "second", 1, direct=True)


def test_advancing_a_rerun_makes_it_a_fork(small_run, tmp_path):
    rerun(small_run, "round-003/step-0002/advantage", tmp_path / "again", direct=True)
    assert advance(tmp_path / "again", direct=True).weights_digest == digest(small_run)


@pytest.mark.parametrize(
    ("at", "overrides", "message"),
    [
        ("round-002/step-0001/scores", [], "names no stage"),
        ("round-002/step-0009/score", [], "no stage round-002/step-0009/score"),
        ("round-004/step-0001/sample", [], "raise `rounds`"),
        ("round-005/step-0001/sample", ["rounds=5"], "has no round-004/step-0001/sample"),
        ("round-002/evaluate", ["data.system_prompt=Hi"], "fork at round-000/prompts"),
        ("round-002/evaluate", ["reward_model.name=scratch:32x1"], "fork at round-001\\."),
        ("round-002/checkpoint", ["steps_per_round=5"], "fork at round-002/step-0001/sample"),
        ("round-009", [], "has not finished round-009"),
        ("round-002/step-0001/sample", ["sampling.max_new_tokens=9999"], "no room"),
        ("round-002/step-0001/sample", ["sede=1"], "Did you mean `seed`"),
    ],
)
def test_a_fork_that_cannot_work_is_refused_before_anything_is_written(
    at, overrides, message, small_run, tmp_path
):
    with pytest.raises(UserError, match=message):
        fork(small_run, at, tmp_path / "fork", overrides, direct=True)
    assert not (tmp_path / "fork").exists()


def test_nothing_is_ever_overwritten(parent, tiny_copy):
    for into, message in [
        (parent, "inside the run"),
        (parent / "sub", "inside the run"),
        (tiny_copy, "another run"),
    ]:
        with pytest.raises(UserError, match=message):
            rerun(parent, "round-001/evaluate", into, direct=True)


def test_pruning_frees_disk_and_breaks_no_fork_replay_or_audit(parent, small_run, tmp_path):
    def size():
        return sum(len(content) for content, _ in snapshot(parent).values())

    with stopping_before("round-002/step-0003/logprobs"):
        fork(parent, "round-002/step-0002/sample", tmp_path / "before", direct=True)
    full = size()
    assert prune(parent, dry_run=True).pruned == ["round-001/checkpoint", "round-002/checkpoint"]
    assert size() == full
    freed = prune(parent).freed_bytes
    assert full - size() == pytest.approx(freed, abs=1000)
    assert freed > full / 3
    assert prune(parent).pruned == []

    assert advance(tmp_path / "before", direct=True).weights_digest == digest(parent)
    assert fork(
        parent, "round-003/step-0001/logprobs", tmp_path / "after", direct=True
    ).weights_digest == digest(parent)
    assert rerun(parent, "round-001/checkpoint", tmp_path / "checkpoint", direct=True).identical
    export(parent, tmp_path / "model", at="round-001/evaluate")
    weights = small_run / "round-001/checkpoint/policy/model.safetensors"
    assert (tmp_path / "model/model.safetensors").read_bytes() == weights.read_bytes()
    result = audit(parent, recompute=True)
    assert (result.sound, result.not_reproducible_here) == (True, [])
    assert advance(parent, 1, direct=True).rounds_done == 4


def test_pruning_keeps_what_a_replay_cannot_give_back(parent):
    path = parent / "round-001/step-0002/update/manifest.json"
    path.write_text(path.read_text().replace('"deterministic": true', '"deterministic": false'))
    (rollouts := parent / "round-001/step-0001/sample/rollouts.parquet").rename(parent / "aside")
    with pytest.raises(DamagedRunError):
        prune(parent)
    (parent / "aside").rename(rollouts)
    result = prune(parent)
    assert (result.pruned, result.kept_inexact) == (["round-002/checkpoint"], ["round-001/checkpoint"])
    assert prune(parent, inexact=True).pruned == ["round-001/checkpoint"]


@pytest.fixture
def other_bits(monkeypatch):
    """As other hardware would: every update rounds differently."""
    from grpo_flow.grpo_stages.engines.devices import compute
    from grpo_flow.grpo_stages.engines.training import learner

    step = learner.clipped_step

    def nudged(optimizer, max_grad_norm):
        for parameter in optimizer.param_groups[0]["params"]:
            parameter.grad.copy_(torch.nextafter(parameter.grad, parameter.grad + 1))
        return step(optimizer, max_grad_norm)

    def switch():
        monkeypatch.setattr(learner, "clipped_step", nudged)
        monkeypatch.setattr(compute, "_processor", lambda: "another")

    return switch


def test_on_other_hardware_a_fork_goes_on_and_an_audit_says_not_reproducible(
    small_run, tmp_path, other_bits, caplog
):
    other_bits()
    result = audit(small_run, recompute=True)
    assert result.sound
    assert result.not_reproducible_here[0].address == "round-001/step-0001/update"
    assert fork(small_run, "round-003/step-0002/update", tmp_path / "fork", direct=True).state == "finished"
    assert "only up to rounding" in caplog.text
    assert audit(tmp_path / "fork", recompute=True).sound


def test_a_fork_outlives_its_parents_redoing_of_what_they_share(small, tmp_path, other_bits):
    run, at = tmp_path / "run", "round-001/step-0002/update"
    train_until("round-001/step-0002/advantage", run, small)
    fork(run, at.replace("update", "advantage"), tmp_path / "fork", direct=True)
    shared = manifest(run, "round-001/step-0001/update")["id"]
    supersede(RunFolder(run), Address(1, 1, "update"), "as after a real divergence")
    other_bits()
    train("tiny", run, small, direct=True)
    assert manifest(run, "round-001/step-0001/update")["id"] != shared
    assert audit(tmp_path / "fork").sound


def test_a_fork_mends_a_run_that_lost_an_artifact(parent, small_run, tmp_path):
    shutil.rmtree(parent / "round-003/step-0002/score")
    assert fork(parent, "round-003/step-0002/score", tmp_path / "fork", direct=True).weights_digest == digest(
        small_run
    )


def test_a_rerun_is_never_stale_and_never_blames_its_parents_samples(small_run, tmp_path):
    address = "round-001/step-0002/update"
    with pytest.raises(UserError, match="sample comes from the parent run"):
        rerun(small_run, address, tmp_path / "again", ["sampling.temperature=0.3"], direct=True)
    assert rerun(small_run, address, tmp_path / "again", direct=True).identical
    with pytest.raises(UserError, match="Give a new folder"):
        rerun(small_run, address, tmp_path / "again", ["learner.token_budget=64"], direct=True)


def test_rounding_elsewhere_excuses_no_edited_reward(parent, other_bits):
    edit(parent, "round-001/step-0001/score/scores.parquet", "reward", lambda reward: reward + 1e-3)
    forge(parent)
    other_bits()
    assert audit(parent, recompute=True).broken[0].address == "round-001/step-0001/score"
