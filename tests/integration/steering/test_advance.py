"""Changing a run between rounds."""

import json
import shutil

import pytest
from judges import CountingJudge
from runs import ids, manifest, snapshot, stopping_before, table, tables, write_jsonl

from grpo_flow.flows.api import advance, audit, export, fork, report, rerun, train
from grpo_flow.storage import GrpoFlowError, UserError, open_run, read_status


def recomputes(run):
    result = audit(run, recompute=True, trust_code=True)
    assert (result.broken, result.not_reproducible_here) == ([], [])
    return result.recomputed > 10


def test_a_run_changes_its_rate_reward_and_data_and_is_rolled_back(run, sums, functions, tmp_path, cli):
    before, more = ids(run), write_jsonl(tmp_path / "b.jsonl", sums[80:92])
    for change in ("optimizer.learning_rate=5e-3", f"rewards+={functions}:brevity", f"data.train+={more}"):
        assert cli("advance", run, "--rounds", 1, "--direct", "--set", change)[0] == 0
    assert before.items() <= ids(run).items()
    stored, status = open_run(run), read_status(run)
    steps, rollouts = stored.steps(), stored.rollouts()
    assert steps.groupby("round").learning_rate.max().tolist() == [2e-4, 2e-4, 5e-3, 5e-3, 5e-3]
    assert steps.groupby("round")["reward/brevity"].count().tolist() == [0, 0, 0, 3, 3]
    assert set(rollouts.query("round == 5").prompt) <= {row["prompt"] for row in sums[80:92]}
    assert list(map(list, status.changes.values())) == [
        ["optimizer.learning_rate"],
        ["rewards"],
        ["data.train", "prompts"],
    ]
    held_out = table(run, "round-000/prompts/test")
    assert table(run, "round-005/step-0000/prompts/test").equals(held_out)
    assert not set(held_out.prompt_id) & set(table(run, "round-005/step-0000/prompts/train").prompt_id)
    assert recomputes(run) and report(run, tmp_path / "report.html").exists()

    accuracies = [each.heldout_accuracy for each in status.rounds]
    best = accuracies.index(max(accuracies))
    assert status.best_round == best < 5
    back = fork(run, "best", tmp_path / "back", ["rounds=0"], direct=True)
    assert (back.state, back.rounds_done) == ("finished", best)
    assert export(tmp_path / "back", tmp_path / "a") == export(run, tmp_path / "b", "best")
    assert advance(tmp_path / "back", 1, direct=True).rounds_done == best + 1
    assert recomputes(tmp_path / "back")
    for address in (
        "round-005/step-0000/prompts",
        "round-005/step-0002/sample",
        "round-003/step-0002/update",
    ):
        assert rerun(run, address, tmp_path / address.replace("/", "."), direct=True).identical


def test_steps_prompts_and_the_schedule_count_on_across_a_change(small, functions, tmp_path):
    settings = [*small, f"rewards+={functions}:clock", "optimizer={learning_rate: 1e-4, warmup_steps: 20}"]
    train("tiny", run := tmp_path / "run", [*settings, "rounds=1"], direct=True)
    advance(run, 2, ["steps_per_round=2", "prompts_per_step=5", "sampling.temperature=0.8"], direct=True)
    steps = open_run(run).steps()
    assert steps.global_step.tolist() == [1, 2, 3, 4, 5, 6, 7]
    assert steps["reward/clock"].tolist() == [0, 1, 2, 3, 4, 5, 6]
    assert steps.learning_rate.tolist() == pytest.approx([1e-4 * step / 20 for step in range(1, 8)])
    assert open_run(run).rounds().global_step.tolist() == [0, 3, 5, 7]
    train(
        "tiny",
        tmp_path / "plain",
        [*settings, "rounds=1", "steps_per_round=1", "prompts_per_step=29"],
        direct=True,
    )
    order = [
        tables(each, "round-*/step-*/sample/rollouts").prompt_id[::4].tolist()
        for each in (run, tmp_path / "plain")
    ]
    assert order[0] == order[1]
    assert recomputes(run)


def test_a_schedule_that_a_run_gains_begins_at_its_peak(run):
    advance(run, 2, ["optimizer.schedule=linear", "optimizer.final_fraction=0"], direct=True)
    falling = [2e-4 * left / 6 for left in range(6, 0, -1)]
    assert open_run(run).steps().learning_rate.tolist() == pytest.approx([2e-4] * 6 + falling)


def test_a_change_waits_for_the_next_round_and_survives_any_stop(run, sums, functions, tmp_path):
    changes = ["algorithm.kl_coef=0.5", f"rewards+={functions}:brevity", "learner.token_budget=256"]
    changes.append(f"data.train+={write_jsonl(tmp_path / 'b.jsonl', sums[80:92])}")
    with stopping_before("round-003/step-0002/score"):
        advance(run, 2, direct=True)
    shutil.copytree(run, broken := tmp_path / "broken")
    advance(run, 2, changes, direct=True)
    last, first = manifest(run, "round-003/step-0003/update"), manifest(run, "round-004/step-0001/update")
    assert [each["settings"]["algorithm"]["kl_coef"] for each in (last, first)] == [0.04, 0.5]
    assert last["runtime"]["learner"]["token_budget"] == 256
    for stop in ("round-004/step-0000/prompts", "round-004/step-0001/sample", "round-004/step-0002/update"):
        with stopping_before(stop):
            advance(broken, 2, changes, direct=True)
    assert advance(broken, 2, changes, direct=True).rounds_done == 4
    assert ids(broken) == ids(run) and not (broken / "superseded").exists()


def test_a_run_gains_a_classifier_and_a_new_reward_model(run, tmp_path):
    export(run, tmp_path / "classifier", model="reward")
    advance(run, 1, [f"rewards+={{kind: classifier, model: {tmp_path / 'classifier'}}}"], direct=True)
    shutil.rmtree(tmp_path / "classifier")
    advance(run, 1, ["reward_model.name=scratch:32x1"], direct=True)
    assert table(run, "round-004/step-0000/scoring_models/sources").role.tolist() == ["reward_model"]
    assert tables(run, "round-00[34]/step-*/score/scores").classifier.notna().all()
    earlier = sum(manifest(run, f"round-00{round}/reward_data")["summary"]["fresh"] for round in range(4))
    assert manifest(run, "round-004/step-0000/reward_data")["summary"] == {"fresh": 0, "replayed": earlier}
    export(run, tmp_path / "new", model="reward")
    assert json.loads((tmp_path / "new/config.json").read_text())["hidden_size"] == 32
    advance(
        run,
        1,
        ["reward_model=null", "rewards=[{kind: math_answer}]", "evaluation.max_prompts=0"],
        direct=True,
    )
    assert read_status(run).rounds_done == 5 and recomputes(run)


@pytest.mark.parametrize("budget", ["null", "{share: 0.5, limit: 200}"])
def test_a_run_gains_a_judge_and_a_reward_model_and_changes_the_judge(budget, small, functions, tmp_path):
    run, judge = tmp_path / "run", CountingJudge(tmp_path / "judge")
    train(
        "tiny", run, [*small, "rounds=1", "reward_model=null", "rewards=[{kind: math_answer}]"], direct=True
    )
    model = "reward_model={loss: pointwise, initial_prompts: 4, heldout_prompts: 2, history: all}"
    advance(
        run,
        1,
        [f"judge={judge.path}", f"labels={budget}", model, "rewards+={kind: reward_model}"],
        direct=True,
    )
    assert manifest(run, "round-002/step-0001/score")["inputs"]["reward_model"]["address"].startswith(
        "round-002"
    )
    if budget != "null":
        assert read_status(run).rounds[2].labels == 18 == len(judge.asked) - 8 + judge_repeats(run)
    status = advance(run, 1, [f"judge={functions}:is_even"], direct=True)
    assert set(table(run, "round-003/reward_data/examples").source_round) == {3}
    assert status.best_round == 3, "earlier rounds were measured by another judge"
    assert recomputes(run)


def judge_repeats(run):
    """The greedy rollouts whose text had been labelled before, and so cost nothing."""
    labelled = tables(run, "round-002/step-*/label/labels")
    known = set(zip(labelled.prompt_id, labelled.completion, strict=True))
    return sum(
        (row.prompt_id, row.completion) in known
        for row in table(run, "round-002/evaluate/rollouts").itertuples()
    )


def test_new_prompts_are_taken_up_once_and_trained_on_first(small, sums, tmp_path, cli):
    (folder := tmp_path / "prompts").mkdir()
    write_jsonl(folder / "part-1.jsonl", sums[:60])
    train("tiny", run := tmp_path / "run", [*small, "rounds=0", f"data.train={folder}"], direct=True)
    write_jsonl(folder / "part-2.jsonl", sums[60:72])
    code, _, error = cli("advance", run, "--rounds", 1, "--direct", "--set", "learner.token_budget=256")
    assert code == 0 and "unless you add --new-prompts" in error
    assert "--new-prompts" in cli("train", "tiny", "--run", run, "--set", *small, f"data.train={folder}")[2]
    advance(run, 1, direct=True, new_prompts=True)
    write_jsonl(folder / "part-3.jsonl", sums[72:78])
    advance(run, 1, direct=True, new_prompts=True)
    advance(run, 1, direct=True, new_prompts=True)
    taken = open_run(run).rollouts().query("round in (2, 3)").prompt[::4].tolist()
    assert sorted(taken[:12]) == sorted(row["prompt"] for row in sums[60:72])
    assert sorted(taken[12:]) == sorted(row["prompt"] for row in sums[72:78])
    assert list(read_status(run).changes) == [2, 3] and recomputes(run)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("model.name=scratch:32x1", "acts once, at round-000/model"),
        ("data.system_prompt=Hi", "acts once, at round-000/prompts"),
        ("learner.precision=bfloat16", "in a fork"),
        ("epochs=2", "--rounds"),
        ("sampling.max_new_tokens=9999", "no room"),
        ("data.train+=absent.jsonl", "no file"),
        ("rewards+=absent.py:f", "Cannot find"),
        ("rewards+={kind: classifier, model: 'scratch:32x1'}", "no trained classification head"),
        ("reward_model.pairs=pairs.jsonl", "labels import"),
        ("rewards+=json:absent", "no function `absent`"),
        ("seed+=1", "not a list"),
    ],
)
def test_a_change_that_cannot_work_is_refused_and_recorded_nowhere(change, message, run):
    before = snapshot(run)
    with pytest.raises(UserError, match=message):
        advance(run, 1, [change], direct=True)
    assert {path for path, state in snapshot(run).items() if before.get(path) != state} <= {run / ".lock"}


def test_settings_under_which_the_run_failed_at_once_can_be_corrected(run, functions, tmp_path):
    shutil.copytree(run, tmp_path / "plain")
    with pytest.raises(GrpoFlowError, match="broken"):
        advance(run, 1, [f"rewards+={functions}:broken"], direct=True)
    status = advance(
        run,
        1,
        ["rewards=[{kind: math_answer}, {kind: reward_model, weight: 0.25, sigmoid: true}]"],
        direct=True,
    )
    assert (status.changes, status.weights_digest) == (
        {},
        advance(tmp_path / "plain", 1, direct=True).weights_digest,
    )
    assert (run / "superseded/attempt-001/round-003/step-0001/sample").exists()


def test_the_plan_can_be_lowered(small, tmp_path, caplog):
    train("tiny", run := tmp_path / "run", [*small, "rounds=1"], direct=True)
    for command, planned in [
        (lambda: train("tiny", run, [*small, "rounds=2"], direct=True), 2),
        (lambda: advance(run, overrides=["rounds=3"], direct=True), 3),
        (lambda: advance(run, 1, direct=True), 4),
        (lambda: train("tiny", run, [*small, "rounds=3"], direct=True), 5),  # That round has begun.
    ]:
        with stopping_before(f"round-00{planned}/step-0002/sample"):
            advance(run, 100, direct=True)
        status = command()
        assert (status.state, status.rounds_done, status.rounds_planned) == ("finished", planned, planned)


def test_an_override_that_cannot_act_is_told_where_it_would(run, tmp_path, cli):
    def warnings(*arguments):
        code, _, error = cli(*arguments, "--direct")
        assert code == 0
        return [
            line
            for line in error.splitlines()
            if line.startswith("Warning") and ("act" in line or "no stage" in line)
        ]

    rate = "--set", "optimizer.learning_rate=1e-3"
    (line,) = warnings(
        "rerun", run, "round-001/step-0002/score", "--into", tmp_path / "a", *rate, "rewards.0.weight=2"
    )
    assert "optimizer.learning_rate" in line and "round-001/step-0002/update" in line
    for number, at in enumerate(["round-002/evaluate", "round-002"]):
        (line,) = warnings("fork", run, "--at", at, "--into", tmp_path / str(number), *rate)
        assert "round-003/step-0001/update" in line
    assert warnings("fork", run, "--at", "round-002/step-0003/update", "--into", tmp_path / "b", *rate) == []
    (line,) = warnings("advance", run, *rate)
    assert "round-003/step-0001/update" in line
    assert advance(run, 1, direct=True).changes == {3: {"optimizer.learning_rate": (2e-4, 1e-3)}}
