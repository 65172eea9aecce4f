"""A run with `labels`: what it asks its judge, and what its reward model makes of the answers."""

import json
import signal
from collections import Counter

import pytest
from judges import CountingJudge, grade
from processes import finish, start
from runs import exploitable, ids, manifest, manifests, table, tables

from grpo_flow.flows.api import advance, audit, check, fork, report, rerun, train
from grpo_flow.grpo_stages.config import load_config
from grpo_flow.grpo_stages.engines.training.reward_model import RewardModel
from grpo_flow.storage import GrpoFlowError, UserError, open_run, read_status

BUDGET, EVALUATION = 76, 3 * 8  # Three tenths of 256 rollouts, and 8 prompts in each of 3 evaluations.


def budgeted(small, judge):
    return [
        *small,
        *(f"judge={judge.path}", "labels.share=0.3", "rewards=[{kind: reward_model, sigmoid: true}]"),
        *("steps_per_round=4", "prompts_per_step=4", "sampling.group_size=8", "sampling.temperature=1.5"),
        *("reward_model.refresh_steps=2", "reward_model.heldout_share=0.3"),
    ]


@pytest.fixture(scope="module")
def done(small, tmp_path_factory):
    folder = tmp_path_factory.mktemp("budget")
    judge = CountingJudge(folder)
    train("tiny", folder / "run", budgeted(small, judge), direct=True)
    return folder / "run", judge


def test_the_budget_is_spent_evenly_in_sets_and_as_check_says(small, done):
    run, judge = done
    planned, status = check("tiny", budgeted(small, judge)), read_status(run)
    assert planned["judge_calls_by_use"] == {"labels": BUDGET, "evaluation": EVALUATION, "rewards": 0}
    assert len(judge.asked) == len(set(judge.asked)) == status.usage.judge_calls <= planned["judge_calls"]
    tested = set(open_run(run).table("prompts/test").prompt)
    assert sum(prompt not in tested for prompt, _ in judge.asked) == BUDGET == status.rounds[-1].labels
    assert max(map(len, judge.calls)) <= 8
    spent = [
        each["summary"]["spent"] for name, each in sorted(manifests(run).items()) if name.endswith("/label")
    ]
    even = [BUDGET * (0.2 + 0.8 * step / 8) for step in range(9)]
    assert all(0 <= due - used < 4 for due, used in zip(even, spent, strict=True))
    labels = open_run(run).table("label/labels")
    assert labels.groupby("group_id").size().median() == 4
    assert labels.label.tolist() == list(map(grade, labels.completion))
    assert tables(run, "*/*/score/scores").label.isna().all()
    assert open_run(run).rollouts().label.notna().sum() == (labels["round"] > 0).sum()


def test_status_gives_the_true_score_the_drift_and_the_tokens(done, cli, tmp_path):
    run, _ = done
    status, stored = json.loads(cli("status", run, "--json")[1]), open_run(run)
    last, labels = status["rounds"][-1], stored.table("label/labels").query("round == 2")
    assert last["true_score_low"] < last["true_score"] == pytest.approx(labels.label.mean())
    sampled = [stored.table(f"{stage}/rollouts") for stage in ("sample", "label", "evaluate")]
    assert status["usage"]["sampled_tokens"] == sum(each.completion_ids.map(len).sum() for each in sampled)
    assert status["usage"]["trained_tokens"] == sampled[0].completion_ids.map(len).sum()
    # In round 1 the reference is the starting policy, so its stored log-probs give the same figures.
    drift = stored.table("drift/drift").merge(stored.rollouts(), on=["round", "rollout_id"])
    to_reference = drift.sampler_logprobs.map(sum) - drift.reference_logprobs.map(sum)
    is_same = (drift.kl - to_reference).abs() < 1e-3
    assert is_same[drift["round"] == 1].all()
    assert not is_same[drift["round"] == 2].all()
    assert "true" in cli("status", run)[1]
    assert stored.trace(labels.rollout_id.iloc[0]).correct == labels.correct.iloc[0]
    assert "True score by round" in report(run, tmp_path / "report.html").read_text()


def test_the_model_refreshes_in_mid_round_on_all_history_but_the_held_out(done):
    run, _ = done
    scored_by = [
        manifest(run, f"round-002/step-000{step}/score")["inputs"]["reward_model"] for step in (2, 3)
    ]
    assert [link["address"] for link in scored_by] == [
        "round-001/reward_train",
        "round-002/step-0002/reward_train",
    ]
    every = open_run(run).table("reward_data/examples")
    # A retraining whose labels make no new pair has no examples at all, which depends on the rounding.
    place = every[~every.replayed].example_id.iloc[-1].partition(":")[0]
    last = table(run, f"{place}/reward_data/examples")
    assert sorted(last.example_id) == sorted(every[~every.replayed].example_id)
    heldout = table(run, "round-002/reward_data/heldout_labels")
    assert len(heldout) == manifest(run, "round-002/reward_train")["summary"]["heldout_rollouts"] > 5
    assert len(last) > 5
    assert not set(heldout.prompt_id) & set(every.prompt_id)


def test_forks_reruns_and_audits_buy_nothing_again(done, tmp_path):
    run, judge = done
    asked = judge.asked
    forked = fork(run, "round-001/step-0002/sample", tmp_path / "fork", direct=True)
    assert forked.weights_digest == read_status(run).weights_digest
    for number, address in enumerate(["round-000/label", "round-002/step-0001/label", "round-001/evaluate"]):
        assert rerun(run, address, tmp_path / str(number), direct=True).identical
    result = audit(run, recompute=True, trust_code=True)
    assert (result.sound, result.not_reproducible_here) == (True, [])
    assert judge.asked == asked
    with pytest.raises(UserError, match="fork at round-001/step-0001/score"):
        fork(run, "round-001/step-0002/sample", tmp_path / "other", ["labels=null"], direct=True)


def test_failures_and_kills_cost_only_the_calls_in_flight(small, done, tmp_path):
    kills = [2, 7, 12]
    judge = CountingJudge(tmp_path, fails_every=7, kills_at=kills)
    command = ["train", "tiny", "--run", tmp_path / "run", "--direct", "--set", *budgeted(small, judge)]
    codes = [finish(start(*command, log=tmp_path / "log")) for _ in range(len(kills) + 1)]
    assert codes == [-signal.SIGKILL] * len(kills) + [0]
    in_flight = [question for number in kills for question in judge.calls[number - 1]]
    assert Counter(judge.asked) == Counter(done[1].asked) + Counter(in_flight)
    assert ids(tmp_path / "run") == ids(done[0])
    assert read_status(tmp_path / "run").usage == read_status(done[0]).usage


def test_a_limit_covers_evaluation_too_and_may_be_raised(small, tmp_path):
    judge = CountingJudge(tmp_path)
    settings = [*budgeted(small, judge), "rounds=1", "labels={limit: 56, choice: favourites}"]
    settings += ["evaluation.samples=1"]
    with pytest.raises(UserError, match="evaluation alone asks about 32"):
        train("tiny", tmp_path / "run", [*settings, "labels.limit=31"], direct=True)
    assert not judge.asked
    status = train("tiny", tmp_path / "run", settings, direct=True)
    assert status.rounds[-1].labels == 24
    assert len(judge.asked) <= 56
    chosen = open_run(tmp_path / "run").table("label/labels").query("not is_random")
    rollouts = open_run(tmp_path / "run").rollouts()
    ranks = rollouts.set_index("rollout_id").groupby("group_id").reward.rank(ascending=False, method="min")
    assert ranks[chosen.rollout_id].max() <= 4
    with pytest.raises(UserError, match=r"raise labels\.limit"):
        advance(tmp_path / "run", 1, ["labels.limit=49"], direct=True)
    assert len(judge.asked) <= 49
    with pytest.raises(UserError, match=r"has bought 24 labels.*raise labels\.limit to 72"):
        advance(tmp_path / "run", None, ["labels.limit=56"], direct=True)
    assert not (tmp_path / "run/round-002").exists()
    assert advance(tmp_path / "run", 2, ["labels.limit=100"], direct=True).rounds[-1].labels == 100 - 4 * 16


def test_an_outage_does_not_use_up_the_limit(small, tmp_path):
    judge = CountingJudge(tmp_path, none_from=4)
    settings = [*budgeted(small, judge), "rounds=1", "labels={limit: 48}", "evaluation.max_prompts=0"]
    with pytest.raises(GrpoFlowError, match="gave no label in 3 steps"):
        train("tiny", tmp_path / "run", settings, direct=True)
    judge.order()
    status = train("tiny", tmp_path / "run", settings, direct=True)
    assert status.usage.judge_calls == len(judge.asked) == 48


def test_a_worse_model_does_not_take_over(small, tmp_path, monkeypatch):
    (tmp_path / "long.py").write_text("def f(completions): return [c.isascii() for c in completions]")
    settings = [
        *budgeted(small, CountingJudge(tmp_path)),
        f"judge={tmp_path}/long.py:f",
        "labels={share: 1, initial_share: 0.8, per_group: 2}",
        "reward_model.heldout_share=0.5",
        "reward_model.loss=pointwise",
        "reward_model.epochs=6",
    ]
    train("tiny", tmp_path / "run", [*settings, "rounds=1"], direct=True)
    monkeypatch.setattr(RewardModel, "end_fit", lambda model: model.module.score.weight.data.neg_())
    for keeps in (True, False):
        forked = tmp_path / str(keeps)
        fork(
            tmp_path / "run",
            "round-001/step-0002/reward_train",
            forked,
            [f"reward_model.keep_better={keeps}"],
            direct=True,
        )
        summary = manifest(forked, "round-001/step-0002/reward_train")["summary"]
        assert summary["auc_after"] < summary["auc_before"] - 0.2
        assert (summary["rejected"], (forked / "round-001/step-0002/reward_train/reward_model").exists()) == (
            keeps,
            not keeps,
        )
    # The audit loads the model from its files, so the one in memory cannot have been the rejected one.
    assert audit(tmp_path / "True", recompute=True).sound


def test_grades_are_learnt_as_they_are(small, tmp_path):
    (tmp_path / "mine.py").write_text(
        "def f(completions, scale): return [len(c) / scale for c in completions]"
    )
    settings = [*small, "labels.share=1", "reward_model.loss=pointwise", f"judge={tmp_path}/mine.py:f"]
    settings += ["rounds=1", "judge.kwargs.scale=400"]
    train("tiny", tmp_path / "run", settings, direct=True)
    examples = table(tmp_path / "run", "round-001/reward_data/examples")
    assert examples.target.tolist() == (examples.completion.str.len() / 400).tolist()
    with pytest.raises(UserError, match="learns grades from 0 to 1"):
        train("tiny", tmp_path / "other", [*settings, "judge.kwargs.scale=1"], direct=True)


def test_label_smoothing_moves_the_targets_toward_a_half(small, tmp_path, monkeypatch):
    seen, fit_batch = set(), RewardModel.fit_batch

    def noting(model, batch, *rest):
        seen.update(round(example.correct, 6) for example in batch)
        return fit_batch(model, batch, *rest)

    monkeypatch.setattr(RewardModel, "fit_batch", noting)
    settings = ["rounds=0", "reward_model.loss=pointwise", "reward_model.label_smoothing=0.2"]
    train("tiny", tmp_path, [*small, *settings], direct=True)
    assert seen == {0.1, 0.9}


def test_a_ranking_judge_gets_whole_groups_within_the_budget(small, tmp_path):
    judge = CountingJudge(tmp_path)
    settings = [*budgeted(small, judge), "judge.ranks=true", "sampling.temperature=0.7"]
    status = train("tiny", tmp_path / "run", settings, direct=True)
    assert {(len(call), len({prompt for prompt, _ in call})) for call in judge.calls} == {(8, 1)}
    assert len(judge.asked) == status.usage.judge_calls == status.rounds[-1].labels == BUDGET // 8 * 8


@pytest.mark.parametrize(
    "timing", ["labels.every_steps=1", "labels.every_steps=12", "reward_model.refresh_steps=1"]
)
def test_a_learned_reward_that_rises_alone_is_reported_from_few_labels(small, tmp_path, timing):
    (tmp_path / "mine.py").write_text("def f(completions): return [False] * len(completions)")
    settings = [*small, *exploitable(tmp_path), f"judge={tmp_path}/mine.py:f", "labels={}", timing]
    (warning,) = train("tiny", tmp_path / "run", settings, direct=True).warnings
    assert "stood still at 0%. The KL from the starting policy is" in warning


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["rewards=[{kind: function, path: 'a.py:f'}]"], "the judge is also a reward"),
        (["algorithm.name=online_rft"], "needs a verdict on every rollout"),
        (["reward_model.supervision=process"], "needs a verdict on every rollout"),
        (["labels.per_group=1"], "pairs need"),
        (["labels.shar=0.2"], "Did you mean `share`"),
        (["judge.timeout=5"], "judge.timeout: unknown key. Did you mean `timeout_seconds`"),
        (["judge={kind: person}"], "give function, llm, unit_tests or human"),
        (["judge.ranks=true", "reward_model.loss=pointwise"], "gives only pairs"),
    ],
)
def test_settings_that_cannot_work_are_refused(overrides, words):
    with pytest.raises(UserError, match=words):
        load_config("tiny", ["judge=a.py:f", "labels={}", *overrides])
