"""The report's browser of groups: what it holds, shows and finds."""

import json
import shutil

import pytest
from reports import Report
from runs import table, tables, write_jsonl
from served import HOSTILE

from grpo_flow.flows.api import train
from grpo_flow.flows.reporting.report import page as report_page
from grpo_flow.storage import GrpoFlowError, open_run

FUNCTIONS = """
def first(completions, trainer_state, **_):
    return [len(text) / 100 - 5 * (trainer_state.global_step == 136) for text in completions]

def fails(completions, trainer_state, **_):
    step = trainer_state.global_step
    return [float("inf") if (step, at) == (200, 7) else 0 for at in range(len(completions))]
"""


def group_means(run):
    scores = tables(run, "*/*/score/scores")
    means = scores.groupby(scores.rollout_id.str.rpartition(".")[0]).reward.mean()
    return means.groupby(means.index.str.partition("/sample").get_level_values(0))


def rates(run, phrase):
    rollouts = tables(run, "*/*/sample/rollouts")
    steps = rollouts.rollout_id.str.partition("/sample")[0]
    return rollouts.completion.str.contains(phrase, regex=False).groupby(steps).mean().tolist()


@pytest.fixture(scope="module")
def long_run(small, tmp_path_factory):
    """300 steps. The reward falls in step 137, and a function fails once in step 201."""
    folder = tmp_path_factory.mktemp("long")
    (folder / "rewards.py").write_text(FUNCTIONS)
    rewards = [
        {"kind": "function", "path": f"{folder}/rewards.py:{name}", "on_error": "skip"}
        for name in ("first", "fails")
    ]
    settings = ["reward_model=null", f"rewards={json.dumps(rewards)}", "rounds=3", "steps_per_round=100"]
    settings += ["prompts_per_step=6", "sampling={group_size: 2, max_new_tokens: 4, temperature: 2}"]
    train(
        "tiny",
        folder / "run",
        [*small, *settings, "algorithm.kl_coef=0", "checkpoint.every_steps=0"],
        direct=True,
    )
    return folder / "run"


def test_a_run_of_300_steps_is_plotted_whole_in_a_small_file(long_run, page, tmp_path):
    shown, scores = Report(page, long_run, tmp_path), tables(long_run, "*/*/score/scores")
    means = scores.groupby(scores.rollout_id.str.partition("/sample")[0]).reward.mean()
    assert shown.charts["Reward"]["training"] == pytest.approx(dict(enumerate(means, 1)), rel=1e-5)
    assert shown.path.stat().st_size < 10_000_000
    assert len(shown.groups("")) == 100
    page.click("#more")
    assert len(shown.groups()) == 200

    page.fill("#search", "1+")
    page.locator("#habit .scatterlayer .js-line").wait_for(state="attached")
    plotted = page.evaluate("document.querySelector('#habit .chart').data[0].y")
    assert plotted == pytest.approx(rates(long_run, "1+")) and len(set(plotted)) > 2


def test_without_room_for_all_it_keeps_the_dip_each_steps_ends_and_printed_ids(
    long_run, page, tmp_path, monkeypatch
):
    monkeypatch.setattr(report_page, "GROUP_BYTES", 300_000)
    shown = Report(page, long_run, tmp_path, steps=[17, "round-002/step-0003/sample:g1.0"], phrases="1+")
    assert len(page.text_content("#data")) < 300_000 * 4 / 3
    assert list(shown.charts["Rollouts with “1+”"]["share"].values()) == pytest.approx(rates(long_run, "1+"))
    page.fill("#search", "1+")
    assert shown.count.endswith("--phrase='1+'")
    page.fill("#search", "")
    held = page.evaluate(
        "unpack('data').json().then(data => data.runs[0].batches.flatMap(b => b.groups.map(g => g.id)))"
    )
    assert len(held) < 0.6 * 1800
    for _, means in group_means(long_run):
        kept = means[means.index.isin(held)]
        assert (kept.min(), kept.max()) == pytest.approx((means.min(), means.max()))
    for step in ("round-002/step-0037", "round-001/step-0017", "round-002/step-0003"):
        assert len(shown.groups(step)) == 6
    page.get_by_role("option", name="137: round-002/step-0037 (reward dipped)").wait_for(state="attached")
    (error,) = tables(long_run, "*/*/score/errors").itertuples()
    assert f"fails {error.error}" in shown.find(error.rollout_id).inner_text()
    lacking = next(name for _, means in group_means(long_run) for name in means.index if name not in held)
    assert shown.find(f"{lacking}.0").count() == 0
    assert f"--step {int(lacking[15:19])}" in shown.count


def test_a_step_that_does_not_exist_is_refused(tiny_run, tmp_path, cli):
    code, _, error = cli("report", tiny_run, "--out", tmp_path / "a.html", "--step", "13")
    assert (code, "up to 12" in error, (tmp_path / "a.html").exists()) == (2, True, False)


def test_groups_are_filtered_and_sorted(tiny_run, page, tmp_path):
    shown, step = Report(page, tiny_run, tmp_path), "round-002/step-0001"
    page.select_option("#sort", "worst")
    means = group_means(tiny_run).get_group(step)
    assert means[shown.groups(step)].tolist() == pytest.approx(sorted(means))
    page.select_option("#filter", "mixed")
    groups = table(tiny_run, f"{step}/advantage/groups")
    assert set(shown.groups()) == set(groups.group_id[groups.accuracy.between(0, 1, "neither")]) != set()


def test_five_functions_leave_room_for_the_text_and_no_verifier_gives_no_verdict(small, page, tmp_path):
    names = [f"a_reward_with_a_long_name_{n}" for n in range(5)]
    (tmp_path / "five.py").write_text(
        "".join(f"def {name}(completions): return [1] * len(completions)\n" for name in names)
    )
    system = {"role": "system", "content": "You are long-winded. " * 5}
    rows = [{"prompt": [system, {"role": "user", "content": f"{n}+1="}]} for n in range(12)]
    settings = [
        f"data={{train: {write_jsonl(tmp_path / 'chat.jsonl', rows)}}}",
        "reward_model=null",
        "rounds=1",
    ]
    rewards = [
        {"kind": "function", "path": f"{tmp_path}/five.py:{name}", "weight": n + 0.5}
        for n, name in enumerate(names)
    ]
    train("tiny", tmp_path / "run", [*small, *settings, f"rewards={json.dumps(rewards)}"], direct=True)
    shown = Report(page, tmp_path / "run", tmp_path)
    heading = page.locator("#groups summary").first.inner_text()
    assert heading.endswith("+1=") and "right" not in heading and "long-winded" not in heading
    row = shown.find("round-001/step-0001/sample:g0.0")
    assert row.locator(".text").bounding_box()["width"] > 800
    assert f"{names[3]} 1.000 \N{MULTIPLICATION SIGN} 3.5" in row.inner_text()
    assert "Training accuracy" not in shown.charts


def test_a_step_whose_reward_function_raised_shows_its_rollouts(small, page, tmp_path):
    (tmp_path / "bad.py").write_text(f"def compute_score(completions): raise TypeError({HOSTILE!r})")
    settings = [
        "reward_model=null",
        f"rewards=[{{kind: function, path: {tmp_path}/bad.py}}]",
        "evaluation.max_prompts=0",
    ]
    with pytest.raises(GrpoFlowError):
        train("tiny", tmp_path / "run", [*small, *settings], direct=True)
    named = shutil.copytree(tmp_path / "run", tmp_path / "<img src=x.png> <b>$a^$ &amp;")
    shown = Report(page, [tmp_path / "run", named], tmp_path)
    assert len(shown.groups()) == 3
    assert HOSTILE in page.locator("p.warning").first.inner_text()
    assert shown.chart("Rollout length").locator(".legendtext").all_text_contents() == ["run", named.name]
    assert page.evaluate("window.ran") is None


def test_a_conversation_keeps_its_turns_and_a_trace_says_why_it_was_left_out(with_tools, page, tmp_path):
    train(
        "tiny", run := tmp_path / "run", [*with_tools, "rounds=1", "algorithm.train_rollouts=2"], direct=True
    )
    row = next(open_run(run).rollouts().query("not kept").itertuples())
    found = Report(page, run, tmp_path).find(row.rollout_id)
    assert found.locator(".text").inner_text() == row.completion
    assert f"because {open_run(run).trace(row.rollout_id).left_out}." in found.inner_text()
