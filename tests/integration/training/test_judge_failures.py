"""What a run keeps, and what it says, when its judge or its reward function has a bad minute."""

import pytest
from judges import CountingJudge
from runs import ids, manifest, tables

from grpo_flow.flows.api import audit, check, fork, rerun, train
from grpo_flow.grpo_stages.execution.sampler import CheckedSampler
from grpo_flow.storage import GrpoFlowError, UserError, read_status
from grpo_flow.storage.verdicts import VERDICTS


def as_both(small, judge):
    return [*small, f"judge={judge.path}", f"rewards=[{{kind: function, path: '{judge.path}'}}]"]


@pytest.fixture(scope="module")
def unbroken(small, tmp_path_factory):
    judge = CountingJudge(tmp_path_factory.mktemp("both"))
    train("tiny", judge.folder / "run", as_both(small, judge), direct=True)
    return judge.folder / "run", judge


def test_a_judge_that_is_also_the_reward_is_asked_once_and_never_by_a_fork(small, unbroken, tmp_path):
    run, judge = unbroken
    asked = len(judge.asked)
    training, initial, heldout, evaluation = 2 * 3 * 12, 8 * 4, 3 * 4 * 4, 3 * 8
    assert asked == training + initial + heldout + evaluation == read_status(run).usage.judge_calls
    assert check("tiny", as_both(small, judge))["judge_calls"] == asked
    assert 12 in map(len, judge.calls)  # A step is still one call.
    fork(run, "round-001/step-0002/score", tmp_path / "fork", direct=True)
    assert rerun(tmp_path / "fork", "round-001/reward_data", tmp_path / "rerun", direct=True).identical
    assert len(judge.asked) == asked


@pytest.mark.parametrize(("down_from", "stage"), [(2, "round-000/reward_data"), (3, "round-000/evaluate")])
def test_a_failing_judge_loses_no_samples_and_no_verdicts(
    small, unbroken, tmp_path, monkeypatch, down_from, stage
):
    judge, sampled, sample = CountingJudge(tmp_path, down_from=down_from), [], CheckedSampler._sample

    def counting(self, address, policy, requests, *rest):
        sampled.extend(request.seed for request in requests)
        return sample(self, address, policy, requests, *rest)

    monkeypatch.setattr(CheckedSampler, "_sample", counting)
    with pytest.raises(UserError, match=f"503 Service Unavailable.* {stage}"):
        train("tiny", tmp_path / "run", [*as_both(small, judge), "judge.retry_seconds=0"], direct=True)
    judge.order()
    train("tiny", tmp_path / "run", as_both(small, judge), direct=True)
    assert len(sampled) == len(set(sampled))
    assert judge.asked == unbroken[1].asked
    assert ids(tmp_path / "run") == ids(unbroken[0])
    assert not list((tmp_path / "run/unfinished").iterdir())


@pytest.mark.parametrize("orders", [{"none_from": 4}, {"down_from": 4}])
def test_a_run_without_rewards_stops_and_then_does_those_steps_again(small, tmp_path, orders):
    def run(name, **orders):
        judge.order(**orders)
        reward = f"{{kind: function, path: '{judge.path}', on_error: skip, retry_seconds: 0}}"
        return train(
            "tiny", tmp_path / name, [*small, "reward_model=null", f"rewards=[{reward}]"], direct=True
        )

    judge = CountingJudge(tmp_path)
    with pytest.raises(GrpoFlowError, match=r"No rollout got a reward in 3 steps in a row. .* (503|None)"):
        run("run", **orders)
    assert (read_status(tmp_path / "run").state, read_status(tmp_path / "run").steps_done) == ("failed", 2)
    assert run("run").weights_digest == run("unbroken").weights_digest
    assert tables(tmp_path / "run", "round-*/*/score/scores").reward.notna().all()


def test_a_silent_judge_stops_a_run_with_a_budget_and_is_asked_again(small, tmp_path):
    judge = CountingJudge(tmp_path, none_from=3)
    settings = [*small, f"judge={judge.path}", "labels.share=0.5", "evaluation.max_prompts=0"]
    with pytest.raises(GrpoFlowError, match="The judge gave no label in 3 steps"):
        train("tiny", tmp_path / "run", settings, direct=True)
    judge.order()
    assert train("tiny", tmp_path / "run", settings, direct=True).state == "finished"
    assert tables(tmp_path / "run", "round-*/*/label/labels").label.notna().all()


@pytest.mark.parametrize(("judged", "accuracy"), [(2, None), (30, 1)])
def test_an_evaluation_with_missing_verdicts_says_so(small, tmp_path, cli, judged, accuracy):
    (tmp_path / "mine.py").write_text(f"def f(completions): return [1] * {judged} + [None] * {32 - judged}")
    settings = [
        *small,
        "rounds=0",
        "reward_model=null",
        "rewards=[{kind: length}]",
        "evaluation.max_prompts=32",
    ]
    _, shown, log = cli(
        "train",
        "tiny",
        "--run",
        tmp_path / "run",
        "--direct",
        "--set",
        *settings,
        f"judge={tmp_path}/mine.py:f",
    )
    assert all(f"no verdict on {32 - judged} of its 32 rollouts" in text for text in (shown, log))
    summary = manifest(tmp_path / "run", "round-000/evaluate")["summary"]
    assert (summary["prompts"], summary["accuracy"]) == (judged, accuracy)


def test_an_audit_finds_an_edited_verdict_and_excuses_a_torn_one(small, tmp_path):
    judge = CountingJudge(tmp_path)
    train("tiny", tmp_path / "run", [*as_both(small, judge), "rounds=0"], direct=True)
    file = tmp_path / "run" / VERDICTS
    file.write_text(file.read_text() + '{"question": "cut off by a ki')
    assert audit(tmp_path / "run").sound
    status = train("tiny", tmp_path / "run", [*as_both(small, judge), "rounds=1"], direct=True)
    assert (audit(tmp_path / "run").sound, status.usage.judge_calls) == (True, len(judge.asked))
    file.write_text(file.read_text().replace('"number": 0.0', '"number": 1.0', 1))
    assert [finding.address for finding in audit(tmp_path / "run").broken] == [VERDICTS]


@pytest.mark.parametrize(("budget", "when"), [("labels=null", "in 3 steps"), ("labels={}", "in round 0")])
def test_a_judge_that_is_down_stops_a_run_that_skips_errors(small, tmp_path, budget, when):
    judge = CountingJudge(tmp_path, down_from=1)
    settings = [*small, f"judge={{path: '{judge.path}', on_error: skip, retry_seconds: 0}}", budget]
    with pytest.raises(GrpoFlowError, match=f"The judge gave no label {when}.*503"):
        train("tiny", tmp_path / "run", settings, direct=True)
    judge.order()
    assert train("tiny", tmp_path / "run", settings, direct=True).state == "finished"
    assert audit(tmp_path / "run", recompute=True, trust_code=True).sound


def test_a_judge_that_is_slow_once_is_asked_again(small, tmp_path):
    (tmp_path / "mine.py").write_text(
        f"import os, time\ndef f(completions):\n if not os.path.exists('{tmp_path}/once'):\n"
        f"  open('{tmp_path}/once', 'w')\n  time.sleep(99)\n return [1] * len(completions)"
    )
    judge = f"judge={{path: '{tmp_path}/mine.py:f', timeout_seconds: 1}}"
    status = train("tiny", tmp_path / "run", [*small, judge, "labels.share=0.5", "rounds=1"], direct=True)
    assert status.state == "finished"
