"""Stages in the background, and sampling ahead of the updates."""

import os
import signal
import threading

import oracle
import pytest
from processes import finish, start, wait_for
from runs import ids, manifest, manifests, table, tables
from transformers import AutoModelForCausalLM

from grpo_flow.flows.api import advance, audit, export, fork, rerun, train
from grpo_flow.grpo_stages.engines.sampling.torch_sampler import TorchSampler
from grpo_flow.grpo_stages.engines.training.learner import TorchLearner
from grpo_flow.storage import GrpoFlowError, read_status

RULES = ["reward_model=null", "rewards=[{kind: math_answer}]", "evaluation.max_prompts=0"]
LAG = ["overlap.lag=1", "steps_per_round=5", "optimizer.learning_rate=1e-3"]
# At the step counts that `awaits` lists, it answers only once that stage is committed.
WAITING = """
import time
from pathlib import Path

def waits(completions, trainer_state, run, awaits, **_):
    while not Path(run, awaits.get(str(trainer_state.global_step), "")).exists():
        time.sleep(0.01)
    return [float(len(text) % 2) for text in completions]
"""


def waiting(folder, awaits, kind=""):
    (folder / "waiting.py").write_text(WAITING)
    kwargs = f"{{run: {folder / 'run'}, awaits: {awaits}}}"
    return (
        f"{{{kind}path: {folder}/waiting.py:waits, kwargs: {kwargs}, timeout_seconds: 60, retry_seconds: 0}}"
    )


def waiting_reward(folder, awaits):
    return f"rewards=[{waiting(folder, awaits, 'kind: function, ')}]"


def digests(run):
    return tables(run, "*/*/update/metrics").weights_digest.tolist()


@pytest.mark.parametrize("more", [[], ["labels={share: 0.5}", "reward_model.refresh_steps=2", *LAG]])
def test_the_background_changes_no_artifact(small, tmp_path, more):
    for value in ("true", "false"):
        settings = [*small, *more, "evaluation.every_steps=1", f"overlap.concurrent={value}"]
        train("tiny", tmp_path / value, settings, direct=True)
    assert ids(tmp_path / "true") == ids(tmp_path / "false")


def test_a_reward_runs_beside_the_reference(small, tmp_path):
    reward = waiting_reward(tmp_path, {"1": "round-001/step-0002/logprobs"})
    assert train("tiny", tmp_path / "run", [*small, *RULES, reward], direct=True).state == "finished"


def test_labels_are_judged_beside_the_next_steps(small, tmp_path):
    judge = waiting(tmp_path, {"1": "round-001/step-0003/update"})
    train("tiny", tmp_path / "run", [*small, f"judge={judge}", "labels={share: 0.5}"], direct=True)
    assert manifest(tmp_path / "run", "round-001/step-0001/label")["summary"]["labelled"]


def test_an_evaluation_is_judged_beside_the_next_steps(small, tmp_path):
    judge = waiting(tmp_path, {"2": "round-001/step-0003/update"})
    settings = [*small, *RULES, f"judge={judge}", "labels={share: 0.1, every_steps: 3}"]
    train("tiny", tmp_path / "run", [*settings, "evaluation={max_prompts: 4, every_steps: 2}"], direct=True)
    assert manifest(tmp_path / "run", "round-001/step-0002/evaluate")["summary"]["accuracy"] is not None


def test_a_checkpoint_is_written_while_the_next_step_is_sampled(small, tmp_path, monkeypatch):
    save, sample, sampled = TorchLearner.save_optimizer, TorchSampler.sample, threading.Semaphore(0)

    def saving(learner, folder):
        if threading.current_thread() is not threading.main_thread():
            saved.append(all(sampled.acquire(timeout=60) for _ in range(3)))
        save(learner, folder)

    saved = []
    monkeypatch.setattr(TorchLearner, "save_optimizer", saving)
    monkeypatch.setattr(TorchSampler, "sample", lambda *each: sampled.release() or sample(*each))
    train("tiny", tmp_path / "run", [*small, *RULES, "rounds=1"], direct=True)
    assert saved == [True]


def test_with_a_lag_a_reward_runs_beside_the_update_before_it(small, tmp_path):
    reward = waiting_reward(tmp_path, {"1": "round-001/step-0001/update", "2": "round-001/step-0004/sample"})
    assert train("tiny", tmp_path / "run", [*small, *RULES, *LAG, reward], direct=True).state == "finished"


def test_ctrl_c_does_not_wait_for_a_reward_that_hangs(small, tmp_path):
    run, reward = tmp_path / "run", waiting_reward(tmp_path, {"2": "../go"})
    settings = [*small, *RULES, reward.replace("timeout_seconds: 60", "timeout_seconds: 3000")]
    process = start("train", "tiny", "--run", run, "--direct", "--set", *settings, log=tmp_path / "log")
    wait_for((run / "round-001/step-0003/logprobs").exists, process)
    os.killpg(process.pid, signal.SIGINT)
    assert finish(process) == 130
    assert "Traceback" not in (tmp_path / "log").read_text()
    assert read_status(run).state == "interrupted"
    assert "round-001/step-0003/score" not in ids(run)
    (tmp_path / "go").touch()
    assert train("tiny", run, settings, direct=True).state == "finished"


@pytest.fixture(scope="module")
def lagged(small, tmp_path_factory):
    train("tiny", run := tmp_path_factory.mktemp("lagged") / "run", [*small, *LAG], direct=True)
    return run


@pytest.mark.parametrize("lag", [1, 2, 9])
def test_each_step_is_sampled_by_the_policy_of_its_lag(small, tmp_path, lag):
    train("tiny", run := tmp_path / "run", [*small, *RULES, *LAG, f"overlap.lag={lag}"], direct=True)
    sampled_by = tables(run, "*/*/sample/rollouts").drop_duplicates("group_id").policy_digest[::3].tolist()
    after = [sampled_by[0], *digests(run)]
    assert len(set(after)) == 11
    assert sampled_by == [after[first + max(0, step - lag)] for first in (0, 5) for step in range(5)]


def test_the_loss_weighs_each_token_against_the_policy_that_sampled_it(lagged, tmp_path):
    export(lagged, tmp_path / "model", at="round-001/step-0002/update")
    model, step = AutoModelForCausalLM.from_pretrained(tmp_path / "model"), lagged / "round-001/step-0003"
    rows = table(step, "sample/rollouts").merge(table(step, "score/scores"))
    groups = []
    for _, group in rows.merge(table(step, "logprobs/logprobs")).groupby("group_id"):
        groups.append([])
        for row, advantage in zip(group.itertuples(), oracle.advantages(list(group.reward)), strict=True):
            now = oracle.token_logprobs(model, row.prompt_ids, row.completion_ids).tolist()
            tokens = zip(now, now, row.reference_logprobs, row.sampler_logprobs, strict=True)
            groups[-1].append([(*token, advantage) for token in tokens])
    summary = manifest(step, "update")["summary"]
    assert summary["loss"] == pytest.approx(oracle.grpo(groups, 0.2, 0.04)[0], abs=1e-5)
    assert summary["logprob_gap"] > 0.01, "the lag is too small for the gap guard to have mistaken it"


def test_a_lagged_run_ends_the_same_after_kills(small, lagged, tmp_path):
    command = ["train", "tiny", "--run", tmp_path / "run", "--direct", "--set", *small, *LAG]
    crashes = [("after", "round-001/step-0002/sample"), ("before", "round-001/step-0004/score")]
    crashes += [("after", "round-001/step-0004/checkpoint"), ("before", "round-001/evaluate")]
    for crash in [*crashes, ("after", "round-002/step-0003/update")]:
        assert finish(start(*command, log=tmp_path / "log", crash=crash)) == -signal.SIGKILL
    assert finish(start(*command, log=tmp_path / "log")) == 0
    assert ids(tmp_path / "run") == ids(lagged)


@pytest.mark.parametrize("stage", ["sample", "score", "update"])
def test_a_lagged_run_forks_and_reruns(lagged, tmp_path, stage):
    address = f"round-002/step-0003/{stage}"
    assert rerun(lagged, address, tmp_path / "rerun", direct=True).identical
    assert list(ids(tmp_path / "rerun")) == [address]
    fork(lagged, address, tmp_path / "fork", direct=True)
    assert ids(tmp_path / "fork")["round-002/evaluate"] == ids(lagged)["round-002/evaluate"]
    fork(lagged, address, tmp_path / "without", ["overlap.lag=0"], direct=True)
    link = manifests(tmp_path / "without")["round-002/step-0004/sample"]["inputs"]["policy"]
    assert link["address"] == "round-002/step-0003/update"


def test_a_new_lag_is_not_called_idle(tiny_copy, caplog):
    advance(tiny_copy, 1, ["overlap.lag=1"], direct=True)
    assert "changes no stage" not in caplog.text
    assert (
        manifest(tiny_copy, "round-004/step-0002/sample")["inputs"]["policy"]["address"]
        == "round-003/checkpoint"
    )


def test_a_lagged_run_audits_and_is_the_same_in_two_parts(small, lagged, tmp_path):
    result = audit(lagged, recompute=True)
    assert result.sound and result.recomputed and not result.not_reproducible_here
    train("tiny", tmp_path / "run", [*small, *LAG, "rounds=1"], direct=True)
    advance(tmp_path / "run", 1, direct=True)
    assert digests(tmp_path / "run") == digests(lagged)


def test_the_digest_guard_notices_a_sampler_that_lags_too_far(small, tmp_path, monkeypatch):
    sync = TorchSampler.sync
    monkeypatch.setattr(TorchSampler, "sync", lambda self, digest: sync(self, self._digest or digest))
    with pytest.raises(GrpoFlowError, match="other weights than those of round-001/step-0001/update"):
        train("tiny", tmp_path / "run", [*small, *RULES, *LAG], direct=True)
    monkeypatch.undo()
    train("tiny", tmp_path / "run", [*small, *RULES, *LAG], direct=True)
    assert audit(tmp_path / "run", recompute=True).sound


def test_the_gap_guard_notices_a_broken_sync_despite_the_lag(small, tmp_path, monkeypatch):
    calls, sample = [], TorchSampler.sample

    def drifting(*arguments):
        calls.append(1)
        shift = 0.1 * (len(calls) > 2)
        return [each._replace(logprobs=[v - shift for v in each.logprobs]) for each in sample(*arguments)]

    monkeypatch.setattr(TorchSampler, "sample", drifting)
    with pytest.raises(GrpoFlowError, match=r"max_logprob_gap.*step-0003/sample was not committed"):
        train("tiny", tmp_path / "run", [*small, *RULES, *LAG], direct=True)
