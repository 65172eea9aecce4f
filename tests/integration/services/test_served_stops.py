"""What the UI shows after a failure, Cancel, Retry, a kill or the loss of the server."""

import os
import shutil
import signal
from contextlib import suppress

import psutil
import pytest
from processes import start
from served import command, is_gone, until

from grpo_flow.storage import read_status


@pytest.mark.slow
def test_retry_keeps_one_progress_card_and_makes_up_a_lost_summary(served, small):
    (served.folder / "stop.py").write_text(
        "import os\n"
        "def stop(completions, trainer_state, **_):\n"
        "    assert trainer_state.global_step < 4 or os.path.exists('mended')\n"
        "    return [0.0] * len(completions)\n"
    )
    overrides = " ".join([*small, "rewards+=stop.py:stop"])
    flow_run = served.trigger("train", run="retried", overrides=overrides)
    assert served.outcome(flow_run)["name"] == "Failed"
    summary, _, card = served.artifacts(flow_run)
    assert card["description"].startswith("Failed at step 4 of 6")
    served.api.delete(f"/artifacts/{summary['id']}").raise_for_status()
    (served.folder / "mended").touch()
    served.set_state(flow_run, "SCHEDULED", "AwaitingRetry")
    assert served.outcome(flow_run)["name"] == "Completed"
    *rounds, card = served.artifacts(flow_run)
    assert card["description"].startswith("Finished at step 6 of 6")
    assert [each["key"][8:-7] for each in rounds[::-1]] == [
        f"round-00{n}-{what}" for n in (1, 2) for what in ("groups", "summary")
    ]


@pytest.mark.slow
def test_a_killed_command_is_marked_crashed_and_a_living_one_is_not(served, small, slowed, monkeypatch):
    from prefect.settings import PREFECT_API_URL, temporary_settings

    from grpo_flow.flows.server.dead_runs import crash_killed_commands

    monkeypatch.setenv("PREFECT_API_URL", f"{served.url}/api")
    (hold := served.folder / "hold1").touch()
    rewards = slowed.replace("wait.py", f"{served.folder}/wait.py")
    process = start(
        "train", "tiny", "--run", served.runs / "killed", "--set", *small, rewards, log=served.folder / "log"
    )
    try:
        reach(served, "killed", "round-001/step-0002/sample")
        (flow_run,) = served.api.post(
            "/flow_runs/filter", json={"flow_runs": {"name": {"any_": ["killed"]}}}
        ).json()
        with temporary_settings({PREFECT_API_URL: f"{served.url}/api"}):
            crash_killed_commands()
        assert served.state(flow_run["id"])["name"] == "Running"
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        hold.unlink()
    assert "was killed" in served.outcome(flow_run["id"])["message"]


def reach(served, name, address):
    until((served.runs / name / address).exists)


def flow_process(served, name):
    return psutil.Process(int((served.runs / name / ".lock").read_text().split()[1]))


@pytest.fixture
def slowed(served):
    """A reward of no weight that waits while the file `hold` exists, so a run stands still in mid-step."""
    hold = served.folder / "hold"
    (served.folder / "wait.py").write_text(
        "import os, time\n"
        "def wait(completions, trainer_state, **_):\n"
        f"    while os.path.exists(f'{hold}{{trainer_state.global_step}}'): time.sleep(0.1)\n"
        "    return [0.0] * len(completions)\n"
    )
    rewards = "{kind: math_answer}, {kind: reward_model, weight: 0.25, sigmoid: true}"
    return f"rewards=[{rewards}, {{kind: function, path: 'wait.py:wait', timeout_seconds: 900}}]"


@pytest.mark.slow
def test_cancel_kill_retry_and_a_server_restart_end_in_the_unbroken_runs_weights(served, tiny_run, slowed):
    shutil.copytree(tiny_run, served.runs / "whole")
    holds = [served.folder / f"hold{step}" for step in (1, 5, 9)]
    for hold in holds:
        hold.touch()
    flow_run = served.trigger(
        "fork", run="whole", at="round-001/step-0001/sample", into="tried", overrides=slowed
    )

    reach(served, "tried", "round-001/step-0002/sample")
    process = flow_process(served, "tried")
    family = [process, *process.children(recursive=True)]
    assert served.outcome(served.trigger("advance", run="tried"))["name"] == "Skipped"
    served.set_state(flow_run, "CANCELLING", "Cancelling")
    assert served.outcome(flow_run)["name"] == "Cancelled"
    until(lambda: all(map(is_gone, family)), 60)
    assert len(family) > 1
    assert read_status(served.runs / "tried").state == "interrupted"
    holds[0].unlink()

    served.set_state(flow_run, "SCHEDULED", "AwaitingRetry")
    reach(served, "tried", "round-002/step-0002/sample")
    flow_process(served, "tried").kill()
    assert served.outcome(flow_run)["name"] == "Crashed"
    holds[1].unlink()

    served.set_state(flow_run, "SCHEDULED", "AwaitingRetry")
    reach(served, "tried", "round-003/step-0002/sample")
    served.children("server_process")[0].kill()
    holds[2].unlink()
    assert served.outcome(flow_run)["name"] == "Completed"
    assert read_status(served.runs / "tried").weights_digest == read_status(tiny_run).weights_digest


@pytest.mark.slow
def test_a_run_that_died_with_its_server_is_marked_crashed_and_schedules_survive(served, tiny_run, slowed):
    (hold := served.folder / "hold2").touch()
    assert command(served, "schedule", "lost", "--cron", "0 0 1 1 *").returncode == 0
    schedules = served.deployment("advance")["schedules"]
    flow_run = served.trigger("train", run="lost", overrides=slowed)
    reach(served, "lost", "round-001/step-0003/sample")
    for child in served.stop(signal.SIGKILL):
        with suppress(psutil.NoSuchProcess):
            child.kill()
    hold.unlink()
    served.start()
    assert served.deployment("advance")["schedules"] == schedules
    assert "No heartbeat" in served.outcome(flow_run)["message"]
    served.set_state(flow_run, "SCHEDULED", "AwaitingRetry")
    assert served.outcome(flow_run)["name"] == "Completed"
    assert read_status(served.runs / "lost").weights_digest == read_status(tiny_run).weights_digest
