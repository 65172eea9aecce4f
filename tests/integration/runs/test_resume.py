import gc
import json
import shutil

import pytest
import torch
from runs import ids, manifest, manifests, stopping_before, table, tables, train_until, write_jsonl

from grpo_flow.flows.api import advance, train
from grpo_flow.grpo_stages.config.loading import load_config
from grpo_flow.grpo_stages.engines.sampling.torch_sampler import TorchSampler
from grpo_flow.grpo_stages.engines.training.learner import TorchLearner
from grpo_flow.grpo_stages.execution.executor import Executor
from grpo_flow.grpo_stages.operations.opening import open_to_train
from grpo_flow.storage import GrpoFlowError, UserError, read_status
from grpo_flow.storage.run_folder import RunFolder


@pytest.fixture(scope="module")
def unbroken(small, tmp_path_factory):
    run = tmp_path_factory.mktemp("unbroken")
    train("tiny", run, small, direct=True)
    return ids(run)


def events(run):
    return json.loads((run / "run.json").read_text())["events"]


def test_train_on_a_finished_run_changes_nothing(tiny_copy, cli):
    before = manifests(tiny_copy)
    assert cli("train", "tiny", "--run", tiny_copy)[0] == 0
    assert manifests(tiny_copy) == before


def test_changed_settings_are_refused_with_the_difference(tiny_copy, cli):
    before = (tiny_copy / "run.json").read_text()
    code, _, error = cli(
        "train", "tiny", "--run", tiny_copy, "--set", "algorithm.clip=0.3", "rewards.1.weight=2"
    )
    assert code == 2
    assert "algorithm.clip: 0.2 in the run, 0.3 now" in error
    assert "rewards.1.weight: 0.25 in the run, 2.0 now" in error
    assert (tiny_copy / "run.json").read_text() == before


def test_a_mid_round_resume_restores_the_reference_and_the_optimizer(small, unbroken, tmp_path):
    train_until("round-002/step-0003/logprobs", tmp_path, small)
    status = read_status(tmp_path)
    assert (status.state, status.rounds_done, status.steps_done) == ("interrupted", 1, 5)
    train("tiny", tmp_path, small, direct=True)
    assert table(tmp_path, "round-002/step-0003/update/metrics").kl[0] > 1e-7
    assert ids(tmp_path) == unbroken


def test_a_resume_at_every_step_sees_the_same_prompts_across_epoch_ends(small, tmp_path):
    overrides = [*small, "data.train.size=6"]
    for step in ["round-001/step-0002", "round-001/step-0003", "round-002/step-0001", "round-002/step-0002"]:
        train_until(f"{step}/sample", tmp_path / "broken", overrides)
    for run in ("broken", "unbroken"):
        train("tiny", tmp_path / run, overrides, direct=True)
    assert ids(tmp_path / "broken") == ids(tmp_path / "unbroken")
    epochs = tables(tmp_path / "broken", "*/*/sample/rollouts").prompt_id[::4].to_numpy().reshape(3, 6)
    assert all(len(set(epoch)) == 6 for epoch in epochs)
    assert len({tuple(epoch) for epoch in epochs}) == 3


def test_advancing_a_moved_run_equals_a_longer_run(small, unbroken, tmp_path):
    train("tiny", tmp_path / "here", [*small, "rounds=1", "checkpoint.every_steps=1"], direct=True)
    moved = shutil.move(tmp_path / "here", tmp_path / "there")
    status = advance(moved, 1, direct=True)
    assert (status.state, status.rounds_done) == ("finished", 2)
    assert ids(moved) == unbroken
    assert train("tiny", moved, [*small, "rounds=1"], direct=True).state == "finished"


def test_advance_counts_from_the_rounds_that_are_done(small, tmp_path):
    train_until("round-001/step-0002/score", tmp_path, small)
    status = advance(tmp_path, 1, direct=True)
    assert (status.state, status.rounds_done) == ("interrupted", 1)
    assert advance(tmp_path, direct=True).state == "finished"


def test_only_the_newest_mid_round_checkpoint_stays(small, tmp_path):
    overrides = [*small, "checkpoint.every_steps=1"]
    train_until("round-002/step-0003/update", tmp_path, overrides)
    kept = {address for address in ids(tmp_path) if address.endswith("checkpoint")}
    assert kept == {"round-001/checkpoint", "round-002/step-0002/checkpoint"}
    train("tiny", tmp_path, overrides, direct=True)
    assert {a for a in ids(tmp_path) if a.endswith("checkpoint")} == {
        "round-001/checkpoint",
        "round-002/checkpoint",
    }


def test_a_new_token_budget_is_recorded_and_replay_uses_the_old_one(small, tmp_path):
    train_until("round-001/step-0002/sample", tmp_path, small)
    train("tiny", tmp_path, [*small, "learner.token_budget=40"], direct=True)
    (event,) = events(tmp_path)
    assert event["details"] == {"learner.token_budget": [512, 40]}
    budgets = [
        manifest(tmp_path, f"round-001/step-000{n}/update")["runtime"]["learner"]["token_budget"]
        for n in (1, 2)
    ]
    assert budgets == [512, 40]


def test_a_data_file_may_move_but_not_change(small, tmp_path):
    rows = [{"prompt": f"{n}+1+2+3=", "answer": n + 6} for n in range(1, 7)]
    first, second, run = write_jsonl(tmp_path / "a.jsonl", rows), tmp_path / "b.jsonl", tmp_path / "run"
    train_until("round-001/step-0002/sample", run, [*small, f"data.train={first}"])
    first.rename(second)
    write_jsonl(first, rows[1:])
    with pytest.raises(UserError, match=r"a\.jsonl does not hold what the run began with"):
        train("tiny", run, [*small, f"data.train={first}"], direct=True)
    assert train("tiny", run, [*small, f"data.train={second}"], direct=True).state == "finished"


def test_a_config_that_failed_before_any_work_can_be_mended_in_place(small, unbroken, tmp_path):
    with pytest.raises(UserError, match="absent"):
        train("tiny", tmp_path, [*small, "data.train=absent.jsonl", "seed=5"], direct=True)
    assert read_status(tmp_path).state == "failed"
    train("tiny", tmp_path, small, direct=True)
    assert ids(tmp_path) == unbroken


def test_a_retry_after_a_failed_commit_never_trains_twice(small, unbroken, tmp_path, monkeypatch):
    commit, failed = RunFolder.commit, set()

    def failing_once(self, draft, content):
        if content.address not in failed:
            failed.add(content.address)
            raise TimeoutError
        return commit(self, draft, content)

    def with_retry(perform, job):
        with pytest.raises(TimeoutError):
            perform(job)
        return perform(job)

    monkeypatch.setattr(RunFolder, "commit", failing_once)
    with open_to_train(tmp_path, load_config("tiny", small)) as opened:
        Executor(opened.folder).run(opened.rounds, with_retry)
    assert ids(tmp_path) == unbroken


@pytest.mark.parametrize("fault", ["gap", "version"])
def test_a_sampler_that_is_not_the_policy_stops_the_run(small, unbroken, tmp_path, fault):
    sample, sync = TorchSampler.sample, TorchSampler.sync

    def off_by_a_tenth(self, *arguments):
        offset = next(offsets)  # The first batch passes the check of the first sync.
        return [
            c._replace(logprobs=[value - offset for value in c.logprobs]) for c in sample(self, *arguments)
        ]

    offsets = iter([0, 0.1])
    train_until("round-001/step-0001/sample", tmp_path, small)
    with pytest.MonkeyPatch.context() as patch:
        if fault == "gap":
            patch.setattr(TorchSampler, "sample", off_by_a_tenth)
        else:
            patch.setattr(
                TorchSampler, "sync", lambda self, digest: sync(self, self.weights_digest() or digest)
            )
        with pytest.raises(
            GrpoFlowError, match="max_logprob_gap" if fault == "gap" else "held other weights"
        ):
            train("tiny", tmp_path, small, direct=True)
    status = read_status(tmp_path)
    assert (status.state, status.steps_done) == ("failed", 1)
    train("tiny", tmp_path, small, direct=True)
    assert ids(tmp_path) == unbroken


@pytest.mark.parametrize("address", ["round-000/reward_data", "round-000/evaluate", "round-001/reward_data"])
def test_a_broken_sync_is_found_before_anything_is_committed_from_it(address, small, unbroken, tmp_path):
    sample = TorchSampler.sample

    def stale(self, *arguments):
        return [c._replace(logprobs=[value - 0.1 for value in c.logprobs]) for c in sample(self, *arguments)]

    train_until(address, tmp_path, small)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(GrpoFlowError, match="max_logprob_gap"):
        patch.setattr(TorchSampler, "sample", stale)
        train("tiny", tmp_path, small, direct=True)
    assert not (tmp_path / address).exists()
    train("tiny", tmp_path, small, direct=True)
    assert ids(tmp_path) == unbroken


@pytest.mark.parametrize("address", ["round-000/model", "round-000/prompts", "round-001/checkpoint"])
def test_a_run_with_a_hole_is_refused_and_left_alone(tiny_copy, cli, address):
    shutil.rmtree(tiny_copy / address)
    before = manifests(tiny_copy)
    for command in (["train", "tiny", "--run", tiny_copy], ["advance", tiny_copy, "--rounds", 1]):
        code, _, error = cli(*command, "--direct")
        assert code == 1
        assert f"{address}, which is missing" in error
    assert manifests(tiny_copy) == before


def test_repeating_an_interrupted_advance_finishes_it(small, tmp_path, cli):
    train("tiny", tmp_path, [*small, "rounds=0"], direct=True)
    with stopping_before("round-002/step-0002/score"):
        advance(tmp_path, 2, direct=True)
    assert cli("advance", tmp_path, "--rounds", 2, "--direct", "--set", "sft.steps=1")[0] == 2
    assert advance(tmp_path, 2, ["learner.token_budget=64"], direct=True).rounds_done == 2
    assert advance(tmp_path, 2, direct=True).rounds_done == 4


@pytest.mark.parametrize("section", ["sft", "reward_model", "optimizer"])
def test_divergence_stops_the_run_and_names_the_setting(small, tmp_path, section):
    with pytest.raises(UserError, match=rf"diverged.*{section}\.learning_rate"):
        train("tiny", tmp_path, [*small, f"{section}.learning_rate=1e12"], direct=True)


def test_running_out_of_memory_names_the_settings_that_help(small, tmp_path, monkeypatch):
    monkeypatch.setattr(TorchLearner, "backward", lambda *_: torch.empty(2**50))
    with pytest.raises(GrpoFlowError, match=r"update ran out of memory.*learner\.token_budget"):
        train("tiny", tmp_path, small, direct=True)


def test_a_run_from_a_newer_release_asks_for_an_upgrade(tiny_copy):
    record = tiny_copy / "run.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"format_version": 99}))
    with pytest.raises(UserError, match="Upgrade"):
        read_status(tiny_copy)


def test_tensor_memory_is_flat_over_rounds(small, tmp_path):
    sizes = []

    def measuring(perform, job):
        artifact = perform(job)
        if job.stage.name == "evaluate":
            gc.collect()
            tensors = [thing for thing in gc.get_objects() if issubclass(type(thing), torch.Tensor)]
            sizes.append(sum(tensor.numel() for tensor in tensors))
        return artifact

    settings = [
        *small,
        "rounds=5",
        "steps_per_round=2",
        "overlap.concurrent=false",
    ]  # No step runs meanwhile.
    with open_to_train(tmp_path, load_config("tiny", settings)) as opened:
        Executor(opened.folder).run(opened.rounds, measuring)
    assert sizes[0] < sizes[1] == sizes[2] == sizes[5]
