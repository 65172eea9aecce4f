"""Naming a round, keeping the best, and leaving a parent behind."""

import shutil

import pytest
from runs import ids, manifest, write_jsonl

from grpo_flow.flows.api import advance, audit, detach, export, fork, prune, rerun, train
from grpo_flow.grpo_stages.operations.stopping import reason_to_stop
from grpo_flow.storage import RunFolder, UserError, open_run, read_status


def test_a_round_names_its_policy(run, sums, tmp_path):
    assert export(run, tmp_path / "a", "round-001") == "round-001/step-0003/update"
    assert export(run, tmp_path / "b", "round-1", model="reward") == "round-001/reward_train"
    fork(run, "round-001", tmp_path / "same", direct=True)
    assert ids(tmp_path / "same") == {at: each for at, each in ids(run).items() if at.startswith("round-002")}
    with pytest.raises(UserError, match="needs one stage"):
        rerun(run, "best", tmp_path / "c")
    other = [f"data.train={write_jsonl(tmp_path / 'b.jsonl', sums[100:140])}", "steps_per_round=1"]
    status = fork(run, "round-002/step-0001/sample", tmp_path / "other", other, direct=True)
    assert status.steps_done == 4 and audit(tmp_path / "other", recompute=True).sound


def test_a_run_with_only_function_rewards_has_a_best_round_and_patience(small, sums, functions, tmp_path):
    prompts = write_jsonl(tmp_path / "p.jsonl", [{"prompt": row["prompt"], "extra": 1} for row in sums[:60]])
    more = write_jsonl(tmp_path / "more.jsonl", [{"prompt": row["prompt"]} for row in sums[60:66]])
    rewards = (
        f"rewards=[{{kind: function, path: '{functions}:clock', weight: -1}}, '{functions}:needs_column']"
    )
    data = f"data={{train: {prompts}, test_sets: {{more: {more}}}}}"
    status = train("tiny", run := tmp_path / "run", [*small, data, rewards, "reward_model=null"], direct=True)
    assert [(each.heldout_accuracy, each.heldout_reward) for each in status.rounds] == [
        (None, 1),
        (None, -2),
        (None, -5),
    ]
    assert status.rounds[2].heldout_rewards == {"clock": 6, "needs_column": 1}
    # That test set lacks a column, which costs it a figure and does not stop the run.
    assert status.rounds[2].test_sets["more"].sources == {"clock": 6, "needs_column": None}
    assert open_run(run).rounds()["heldout/more/reward/clock"].tolist() == [0, 3, 6]
    assert status.best_round == 0
    assert reason_to_stop(RunFolder(run), None, 3) is None
    assert "reward has not risen above 1 since round 0" in reason_to_stop(RunFolder(run), None, 2)
    assert audit(run, recompute=True).sound and audit(run, recompute=True, trust_code=True).sound


def test_every_test_set_shows_on_the_console_and_in_the_trackers(small, sums, tmp_path, cli):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    more = f"data.test_sets={{more: {write_jsonl(tmp_path / 'more.jsonl', sums[:8])}}}"
    run = tmp_path / "run"
    _, output, error = cli(
        "train", "tiny", "--run", run, "--direct", "--set", *small, more, "trackers=[tensorboard]"
    )
    rates = open_run(run).table("evaluate/rates").query("test_set == 'more'").value.tolist()
    assert f"more: accuracy {rates[-1]:.1%}" in error and output.count(" more ") == 3
    logged = events.EventAccumulator(str(run / "tensorboard")).Reload().Scalars("heldout/more/accuracy")
    assert (
        [each.value for each in logged] == rates == open_run(run).rounds()["heldout/more/accuracy"].tolist()
    )


def test_prune_keeps_the_best_round_and_drops_old_reward_models(tiny_copy, tmp_path):
    advance(tiny_copy, 1, ["evaluation.max_prompts=64", "steps_per_round=1"], direct=True)
    advance(tiny_copy, 1, ["optimizer.learning_rate=3e-2"], direct=True)
    best = read_status(tiny_copy).best_round
    assert best == 4, "the rounds before it were measured on other prompts"
    result = prune(tiny_copy, keep_best=True, reward_models=True)
    holders = {path.parts[-4] for path in tiny_copy.glob("round-*/checkpoint/policy/*.safetensors")}
    assert holders == {f"round-00{best}", "round-005"}
    assert (
        "round-000/reward_train" in result.reward_models
        and f"round-00{best}/reward_train" not in result.reward_models
    )
    assert not (tiny_copy / "round-000/reward_train/reward_model").exists()
    checked = audit(tiny_copy, recompute=True)
    assert checked.sound and "Not recomputed: score, where its model was pruned." in checked.notes
    assert fork(tiny_copy, "best", tmp_path / "back", [f"rounds={best + 1}"], direct=True).state == "finished"
    with pytest.raises(UserError, match="prune --reward-models"):
        export(tiny_copy, tmp_path / "old", "round-000", model="reward")
    assert advance(tiny_copy, 1, direct=True).rounds_done == 6


def test_a_detached_fork_of_a_fork_needs_neither_parent(run, functions, tmp_path):
    first, second, attached = tmp_path / "first", tmp_path / "second", tmp_path / "attached"
    fork(run, "round-001", first, [f"judge={functions}:is_even"], direct=True)
    for folder in (second, attached):
        fork(first, "round-002/step-0003/score", folder, ["seed=1"], direct=True)
    expected = advance(attached, 1, direct=True)
    assert detach(second) > 0 and detach(second) == 0
    assert manifest(second / "parent/parent", "round-001/checkpoint") == manifest(run, "round-001/checkpoint")
    shutil.rmtree(run)
    shutil.rmtree(first)
    status = advance(moved := second.rename(tmp_path / "moved"), 1, direct=True)
    assert (status.weights_digest, status.usage) == (expected.weights_digest, expected.usage)
    assert prune(moved).pruned == ["round-001/checkpoint", "round-002/checkpoint"]
    assert audit(moved, recompute=True).sound
    assert fork(moved, "round-001", tmp_path / "third", ["rounds=2"], direct=True).rounds_done == 2
