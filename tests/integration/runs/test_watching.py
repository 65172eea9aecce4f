"""The reward-hacking warning, stopping rules and trackers."""

import pytest
from runs import exploitable, stopping_before

from grpo_flow.flows.api import advance, train
from grpo_flow.grpo_stages.monitoring import trackers
from grpo_flow.grpo_stages.operations.stopping import reason_to_stop
from grpo_flow.storage import GrpoFlowError, UserError, open_run, read_status
from grpo_flow.storage.run_folder import RunFolder


def test_an_exploitable_reward_model_is_reported_and_can_stop_the_run(small, tmp_path, caplog):
    settings = [*small, *exploitable(tmp_path), "reward_hacking.action=stop"]
    for _ in range(2):  # A resume stops at the same place.
        with pytest.raises(GrpoFlowError, match="Possible reward hacking"):
            train("tiny", tmp_path / "run", settings, direct=True)
    (event,) = RunFolder(tmp_path / "run").record().events
    status = read_status(tmp_path / "run")
    assert (status.state, status.steps_done) == ("failed", event.details["step"] - 1)
    rollouts = open_run(tmp_path / "run").rollouts().set_index("rollout_id")
    blamed = rollouts.loc[[row["rollout_id"] for row in event.details["rollouts"]]]
    assert not blamed.correct.any()
    assert blamed.reward.min() > rollouts.reward.median()
    assert blamed.index[0] in caplog.text

    status = advance(tmp_path / "run", None, ["reward_hacking.action=warn"], direct=True)
    assert (status.state, status.warnings) == ("finished", [event.details["message"]])


def test_an_honest_run_is_not(tiny_run):
    assert read_status(tiny_run).warnings == []


def test_a_schedule_stops_at_its_limit_or_when_accuracy_stops_rising(tiny_run):
    folder, accuracies = RunFolder(tiny_run), open_run(tiny_run).rounds().heldout_accuracy
    since_best = 3 - accuracies.idxmax()
    assert reason_to_stop(folder, 4, since_best + 1) is None
    assert "limit of 3" in reason_to_stop(folder, 3, None)
    assert f"{accuracies.max():.1%}" in reason_to_stop(folder, None, since_best)


def tracked_run(name, small, run):
    pytest.importorskip(name)
    with stopping_before("round-002/step-0002/score"):
        train("tiny", run, [*small, f"trackers=[{name}]"], direct=True)
    train("tiny", run, [*small, f"trackers=[{name}]"], direct=True)
    return list(enumerate(map(pytest.approx, open_run(run).steps().reward), 1))


def test_tensorboard_gets_each_step_once(small, tmp_path):
    expected = tracked_run("tensorboard", small, tmp_path / "run")
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(tmp_path / "run/tensorboard")).Reload()
    assert [(event.step, event.value) for event in events.Scalars("reward")] == expected
    assert [event.step for event in events.Scalars("heldout_accuracy")] == [0, 3, 6]


def test_mlflow_gets_each_step_once_in_one_run(small, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    expected = tracked_run("mlflow", small, tmp_path / "run")
    from mlflow import MlflowClient

    client = MlflowClient()
    (run,) = client.search_runs([client.get_experiment_by_name("grpo-flow").experiment_id])
    assert [
        (each.step, each.value) for each in client.get_metric_history(run.info.run_id, "reward")
    ] == expected


def test_wandb_gets_the_figures_offline(small, tmp_path, monkeypatch, caplog):
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    tracked_run("wandb", small, tmp_path / "run")
    assert "wandb failed" not in caplog.text
    stored = max((tmp_path / "run").glob("wandb/offline-*/*.wandb")).read_bytes()
    assert repr(open_run(tmp_path / "run").steps().reward.tolist()[-1]).encode() in stored


def test_a_failing_tracker_costs_no_training_and_a_missing_one_is_refused(
    small, tmp_path, monkeypatch, caplog
):
    monkeypatch.setitem(trackers.TRACKERS, "wandb", lambda *_: 1 / 0)
    monkeypatch.setattr(trackers, "find_spec", lambda name: name == "wandb" or None)
    with pytest.raises(UserError, match=r"\[mlflow\]"):
        train("tiny", tmp_path / "run", [*small, "rounds=0", "trackers=[mlflow]"], direct=True)
    assert (
        train("tiny", tmp_path / "run", [*small, "rounds=0", "trackers=[wandb]"], direct=True).state
        == "finished"
    )
    assert "wandb failed" in caplog.text
