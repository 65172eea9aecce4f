"""What a report says and plots, in a real browser, against the run's Parquet files."""

import re
import shutil
from functools import partial

import pandas as pd
import pytest
from judges import CountingJudge
from places import CASES
from reports import Report
from runs import exploitable, table, tables, write_jsonl

from grpo_flow.flows.api import advance, evaluate, fork, rerun, train
from grpo_flow.grpo_stages.config.recipes import RECIPES
from grpo_flow.grpo_stages.data.readers.tasks import generate
from grpo_flow.storage import GrpoFlowError, read_status

close = partial(pytest.approx, rel=1e-5, abs=1e-9)
HELPED = "Did the reward model help?"


def by_step(run, name, figure, first=1):
    """A figure of each step's table, by the step's number."""
    files = sorted(run.glob(f"round-*/step-*/{name}.parquet"))
    return {step: figure(pd.read_parquet(file)) for step, file in enumerate(files, first)}


def rewards(run, first=1):
    return by_step(run, "score/scores", lambda scores: scores.reward.mean(), first)


def equal_rewards(scores):
    return (scores.groupby(scores.rollout_id.str.rpartition(".")[0]).reward.nunique() == 1).mean()


LIKE_GRPO = ("reinforce", "dr_grpo", "gspo", "mean_variance")


@pytest.mark.parametrize(
    "method", [pytest.param(name, marks=[pytest.mark.slow] * (name in LIKE_GRPO)) for name in RECIPES]
)
def test_every_methods_charts_and_groups_are_those_of_its_tables(method, small, page, tmp_path):
    train("tiny", run := tmp_path / "run", [*small, f"algorithm.name={method}"], direct=True)
    shown = Report(page, run, tmp_path)
    assert shown.answer("Method").startswith(f"{method} on ")
    heldout = {3 * n: table(run, f"round-00{n}/evaluate/rollouts").correct.mean() for n in range(3)}
    assert shown.charts["Held-out accuracy"] == {"greedy": close(heldout)}
    losses = by_step(run, "update/metrics", lambda metrics: metrics.loss[0])
    assert shown.charts["Loss"]["policy"] == close(
        {step: loss for step, loss in losses.items() if pd.notna(loss)}
    )
    if method in ("sft", "rft", "dpo"):  # The policy samples none of their training rollouts.
        assert not {"Training accuracy", "Entropy", "Rollout length"} & set(shown.charts)
        assert list(shown.charts["Reward"]) == ["held-out"]
        assert shown.answer("Reward hacking").startswith("The check did not run")
        assert page.locator(".rounds tr").nth(2).locator("td").all_inner_texts()[:3] == ["1", "-", "-"]
    else:
        assert shown.charts["Reward"]["training"] == close(rewards(run))
        accuracy = by_step(run, "score/scores", lambda scores: scores.correct.mean())
        assert shown.charts["Training accuracy"] == {"accuracy": close(accuracy)}
        lengths = by_step(run, "sample/rollouts", lambda rollouts: rollouts.completion_ids.map(len).mean())
        assert shown.charts["Rollout length"] == {"length": close(lengths)}
    assert shown.answer(HELPED).startswith("No step has learnt") == (method in ("sft", "rft", "online_rft"))
    assert ("`beta` is 0.1" in shown.answer("Method")) == (method in ("dpo", "gvpo"))
    equal = by_step(run, "score/scores", equal_rewards)
    assert shown.charts["Groups without a signal"]["equal rewards"] == close(equal)

    groups = table(run, "round-002/step-0003/advantage/groups").group_id.tolist()
    assert shown.groups() == groups
    assert f"holds {len(groups)} of the {len(groups)} groups of step 6" in shown.count
    rows = table(run, "round-002/step-0003/advantage/advantages").merge(tables(run, "*/*/score/scores"))
    for row in rows.iloc[[0, -1]].itertuples():
        text = shown.find(row.rollout_id).inner_text()
        figures = [float(re.search(rf"{name} (\S+)", text)[1]) for name in ("advantage", "\nreward")]
        assert figures == pytest.approx([row.advantages.mean(), row.reward], abs=6e-4)
        assert ("It was left out, because" in text) == (not row.kept)


def test_ppos_equal_rewards_are_not_its_zero_advantages(small, page, tmp_path):
    (tmp_path / "same.py").write_text("def compute_score(completions): return [1] * len(completions)")
    settings = [
        "algorithm.name=ppo",
        "reward_model=null",
        f"rewards=[{{kind: function, path: {tmp_path}/same.py}}]",
    ]
    train("tiny", run := tmp_path / "run", [*small, *settings, "rounds=1"], direct=True)
    shown = Report(page, run, tmp_path)
    curves = shown.charts["Groups without a signal"]
    assert (set(curves["equal rewards"].values()), set(curves["all advantages 0"].values())) == ({1}, {0})
    assert shown.answer(HELPED).startswith("The run has trained none")
    assert shown.answer("Reward hacking").startswith("The check did not run")


def test_it_opens_with_the_best_round_the_reward_model_the_check_and_the_cost(tiny_run, page, tmp_path, cli):
    shown = Report(page, tiny_run, tmp_path)
    greedy = pd.concat([table(tiny_run, f"round-00{n}/evaluate/rates") for n in range(4)], ignore_index=True)
    best, text = greedy.loc[greedy.value.idxmax()], shown.answer("Best round")
    assert text.startswith(f"Round {best.name}. ")
    assert f"{best.value:.1%} (95% interval {best.low:.1%} to {best.high:.1%}, 128 prompts)" in text
    command = page.inner_text(".answer code").replace("my-model", str(tmp_path / "model")).split()
    assert f"of round-00{best.name}/" in cli(*command[1:])[1]

    scores = table(tiny_run, "round-003/reward_train/heldout_scores")
    scores["group"] = scores.rollout_id.str.rpartition(".")[0]
    pairs = scores.merge(scores, on="group").query("label_x > label_y")
    right = (
        (pairs.score_after_x > pairs.score_after_y) + (pairs.score_after_x == pairs.score_after_y) / 2
    ).mean()
    assert (
        f"{right:.0%} of {len(pairs)} held-out pairs within {pairs.group.nunique()} groups"
        in shown.answer(HELPED)
    )
    assert shown.charts["Pairs ranked correctly"]["after retraining"][12] == close(right)
    assert f"ranks {right:.0%} of {len(pairs)} held-out pairs" in cli("status", tiny_run)[1]

    assert "found nothing. It had enough verdicts at 10 of 12 steps" in shown.answer("Reward hacking")
    patterns = [
        "*/*/sample/rollouts",
        "*/evaluate/rollouts",
        "*/reward_data/heldout",
        "round-000/reward_data/rollouts",
    ]
    tokens = sum(tables(tiny_run, each).completion_ids.map(len).sum() for each in patterns)
    assert shown.answer("Cost").startswith(f"{tokens:,} sampled tokens, and 0 labels")
    assert shown.marks("Reward", "round") == [0, 4, 8]


def test_a_point_shows_its_value_and_a_click_opens_its_step(tiny_run, page, tmp_path):
    shown = Report(page, tiny_run, tmp_path)
    (chart := shown.chart("Training accuracy")).scroll_into_view_if_needed()
    box = chart.locator(".point").nth(5).bounding_box()
    page.mouse.move(box["x"] + 3, box["y"] + 3)
    accuracy = table(tiny_run, "round-002/step-0002/score/scores").correct.mean()
    assert float(re.search(r"([\d.]+)%", chart.locator(".hovertext").text_content())[1]) == pytest.approx(
        100 * accuracy, abs=0.06
    )
    page.mouse.down()
    page.mouse.up()
    page.get_by_text("groups of step 6").wait_for()
    assert shown.groups() == table(tiny_run, "round-002/step-0002/advantage/groups").group_id.tolist()


def test_a_fork_is_named_and_marked_beside_its_parent_and_nothing_overlaps(tiny_run, page, tmp_path):
    fork(
        tiny_run,
        "round-003/step-0002/sample",
        other := tmp_path / "other",
        ["algorithm.kl_coef=0.5"],
        direct=True,
    )
    shown = Report(page, [tiny_run, other], tmp_path)
    page.get_by_role("row", name="algorithm.kl_coef 0.04 0.5").wait_for()
    curves = shown.charts["Reward"]
    assert curves["run: training"] == close(rewards(tiny_run))
    assert curves["other: training"] == close(rewards(tiny_run) | rewards(other, first=10))
    assert shown.marks("Reward", "fork") == [9]
    first, second = (each.bounding_box() for each in page.locator(".rounds:has-text('time')").all())
    assert first["y"] + first["height"] <= second["y"]
    assert page.evaluate("document.documentElement.scrollWidth") <= 1280


def test_a_rerun_says_what_it_ran_and_shows_its_own_scores(tiny_run, page, tmp_path):
    rerun(
        tiny_run,
        "round-001/step-0002/score",
        again := tmp_path / "again",
        ["rewards.0.weight=2"],
        direct=True,
    )
    shown = Report(page, again, tmp_path)
    assert page.inner_text(".state").startswith("finished, a rerun of one stage")
    assert "of 3 rounds" not in page.inner_text("main")
    assert "rewards.0.weight: 1.0 -> 2.0" in shown.answer("Rerun")
    assert shown.charts["Reward"]["training"] == close({1: rewards(tiny_run)[1]} | rewards(again, first=2))
    assert "× 2" in shown.find("round-001/step-0002/sample:g0.0").inner_text()  # noqa: RUF001


def test_a_stopped_run_shows_the_step_that_stopped_it_and_its_fork_keeps_the_warning(small, page, tmp_path):
    with pytest.raises(GrpoFlowError, match="reward hacking"):
        train(
            "tiny",
            run := tmp_path / "run",
            [*small, *exploitable(tmp_path), "reward_hacking.action=stop"],
            direct=True,
        )
    shown, (warning,) = Report(page, run, tmp_path), read_status(run).warnings
    last = read_status(run).steps_done + 1
    assert shown.charts["Reward"]["training"] == close(rewards(run))
    assert [max(rewards(run))] == shown.marks("Reward", "warning") == [last]
    assert "hacking warning, not trained on" in page.inner_text("#step option:checked")
    assert shown.groups()[0] == f"round-001/step-{last:04d}/sample:g0"
    assert shown.answer("Reward hacking").startswith("The check found signs")
    assert shown.answer(HELPED).startswith("The policy seems to exploit it")
    (link := page.locator("[data-find]").last).click()
    assert page.get_attribute(".rollout.found", "data-id") == link.inner_text()

    overrides = ["reward_hacking.action=ignore", f"steps_per_round={last}"]
    for step, expected in [(f"{last:04d}/update", [warning]), (f"{last:04d}/sample", [])]:
        status = fork(run, f"round-001/step-{step}", into := tmp_path / step[5:], overrides, direct=True)
        Report(page, into, tmp_path)
        assert status.warnings == page.locator(".warning summary").all_inner_texts() == expected


def test_a_check_that_was_off_is_not_said_to_have_run(small, page, tmp_path):
    train("tiny", run := tmp_path / "run", [*small, "rounds=1", "reward_hacking.action=ignore"], direct=True)
    fork(run, "last", tmp_path / "fork", ["reward_hacking.action=warn"], direct=True)
    assert Report(page, tmp_path / "fork", tmp_path).answer("Reward hacking").startswith("The check was off")
    advance(run, 1, ["reward_hacking.action=warn"], direct=True)
    assert "at 3 of 6 steps. It was off at 3." in Report(page, run, tmp_path).answer("Reward hacking")


def test_an_evaluations_folder_is_not_called_a_training(tiny_run, page, tmp_path):
    result = evaluate(
        tiny_run, at="round-001", overrides=["evaluation.max_prompts=9"], into=tmp_path / "kept"
    )
    assert f"accuracy {result.accuracy:.1%}" in Report(page, tmp_path / "kept", tmp_path).answer("Evaluation")
    assert page.locator("dt").count() == 1


def test_a_budgets_true_and_learned_scores_are_plotted_against_labels_and_kl(small, page, tmp_path):
    settings = [f"judge={CountingJudge(tmp_path).path}", "labels.share=0.5", "rewards=[{kind: reward_model}]"]
    train("tiny", run := tmp_path / "run", [*small, *settings, "reward_model.refresh_steps=1"], direct=True)
    shown = Report(page, run, tmp_path)
    true = by_step(run, "label/labels", lambda labels: labels.label.mean())
    kl = by_step(run, "drift/drift", lambda drift: drift.kl.mean())
    chart = shown.chart("True and learned score against KL").evaluate("chart => chart.data")
    assert [(each["x"], each["y"], each["yaxis"]) for each in chart] == [
        (close([*kl.values()]), close([*true.values()]), "y"),
        (close([*kl.values()]), close([*rewards(run).values()]), "y2"),
    ]
    bought = tables(run, "**/label/labels").question.nunique()
    assert shown.charts["True and learned score against labels"]["true score"][bought] == close(true[6])
    assert f"got {bought} labels, for 72 training rollouts" in shown.answer("Cost")
    assert "It was the only reward" in shown.answer(HELPED)
    assert re.search(r"of \d labelled right", page.inner_text("#groups"))


def test_each_reward_source_and_test_set_has_a_curve_and_a_change_is_marked(small, page, tmp_path):
    more = write_jsonl(tmp_path / "more.jsonl", list(generate("sums", "test", 200))[-5:])
    train(
        "tiny", run := tmp_path / "run", [*small, "rounds=1", f"data.test_sets={{more: {more}}}"], direct=True
    )
    advance(run, 1, ["rewards+={kind: length}"], direct=True)
    shown = Report(page, run, tmp_path)
    lengths = by_step(run, "score/scores", lambda scores: scores.get("length", pd.Series()).mean())
    assert shown.charts["Reward source: length"]["training"] == close(
        {step: lengths[step] for step in (4, 5, 6)}
    )
    assert list(shown.charts["Reward source: math_answer"]) == ["training", "held-out", "held-out more"]
    rollouts = table(run, "round-002/evaluate/rollouts").query("test_set == 'more'")
    assert shown.charts["Held-out accuracy: more"]["greedy"][6] == close(rollouts.correct.mean())
    assert (
        shown.find(rollouts.rollout_id.iloc[0]).locator(".text").text_content() == rollouts.completion.iloc[0]
    )
    assert shown.marks("Reward", "change") == [3]
    assert "Round 2 changed rewards" in shown.answer("Method")


@pytest.mark.parametrize("name", ["format_1", "format_1_special_tokens"])
def test_a_run_of_the_first_release_has_a_report(name, page, tmp_path):
    shutil.unpack_archive(CASES / f"{name}.tar.gz", tmp_path)
    assert Report(page, tmp_path / "run", tmp_path).charts["Reward"]["training"] == close(
        rewards(tmp_path / "run")
    )
