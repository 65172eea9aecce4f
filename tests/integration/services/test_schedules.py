"""Schedules and work pools, on the real server of `grpo-flow serve`."""

import os
import shutil
import subprocess
import sys

import pytest
from runs import write_jsonl
from served import Served, command, until

from grpo_flow.flows.api import advance, fork, train
from grpo_flow.grpo_stages.data.readers.tasks import generate
from grpo_flow.storage import read_status


@pytest.mark.slow
def test_a_schedule_with_a_mistyped_run_pauses_itself(served):
    assert "pauses itself" in command(served, "schedule", "typo", "--every", "5s").stderr
    until(lambda: not served.deployment("advance")["schedules"][0]["active"])
    assert command(served, "schedule", "typo", "--remove").returncode == 0
    query = {"flow_runs": {"name": {"any_": ["typo"]}, "state": {"type": {"any_": ["FAILED"]}}}}
    (tick, *_) = until(lambda: served.api.post("/flow_runs/filter", json=query).json())
    assert "There is no run 'typo'" in tick["state"]["message"]


@pytest.mark.slow
def test_a_schedule_advances_a_run_over_two_ticks_and_then_pauses(served, tiny_run):
    run = served.runs / "scheduled"
    fork(tiny_run, "round-001/evaluate", run, ["rounds=1"], direct=True)
    assert command(served, "schedule", "scheduled", "--cron", "often").returncode == 2
    assert command(served, "schedule", "scheduled", "--every", "12s", "--max-rounds", 3).returncode == 0
    until(lambda: not served.deployment("advance")["schedules"][0]["active"])
    query = {"flow_runs": {"name": {"any_": ["scheduled"]}}}

    def ticks():
        return [each["state_name"] for each in served.api.post("/flow_runs/filter", json=query).json()]

    until(lambda: set(ticks()) <= {"Completed", "Skipped"})
    assert ticks().count("Completed") == 2
    assert read_status(run).weights_digest == read_status(tiny_run).weights_digest


@pytest.mark.slow
def test_with_one_place_late_ticks_are_skipped_and_each_tick_takes_new_prompts(small, tmp_path):
    rows, served = list(generate("sums", "train", 60)), Served(tmp_path)
    (tmp_path / "slow.py").write_text(
        "import time\ndef slow(completions):\n    time.sleep(12)\n    return [0] * len(completions)"
    )
    data = write_jsonl(tmp_path / "prompts.jsonl", rows[:50])
    train("tiny", run := served.runs / "job", [*small, "rounds=0", f"data.train={data}"], direct=True)
    advance(run, overrides=[f"rewards+={tmp_path}/slow.py:slow"], direct=True)
    write_jsonl(data, rows)
    served.start("--limit", "1")
    try:
        assert command(served, "schedule", "job", "--every", "20s", "--new-prompts").returncode == 0

        def ended():
            ticks = served.api.post("/flow_runs/filter", json={"sort": "EXPECTED_START_TIME_ASC"}).json()
            return [each["state_name"] for each in ticks if each["state_type"] == "COMPLETED"]

        until(lambda: len(ended()) >= 3, 300)
        assert ended()[:3] == ["Completed", "Skipped", "Skipped"]
    finally:
        served.stop()
    assert "prompts" in read_status(run).changes[1]


@pytest.mark.slow
def test_the_deployments_run_on_a_work_pool(served, tiny_run, tmp_path):
    shutil.copytree(tiny_run, tmp_path / "pooled")
    served.api.post("/work_pools/", json={"name": "gpus", "type": "process"}).raise_for_status()
    environment = os.environ | {"PREFECT_API_URL": f"{served.url}/api"}
    code = f"from grpo_flow.flows.deployments import deploy; deploy('gpus', {str(tmp_path)!r})"
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)
    template = {
        "job_configuration": {"image": "{{ image }}"},
        "variables": {"properties": {"image": {"type": "string"}}},
    }
    pool = {"name": "boxes", "type": "docker", "base_job_template": template}
    served.api.post("/work_pools/", json=pool).raise_for_status()
    asking = (
        "from grpo_flow.flows.deployments import deploy; deploy('boxes', 's3://a/b', 'mine', {'gpus': 1})"
    )
    refused = subprocess.run([sys.executable, "-c", asking], env=environment, capture_output=True, text=True)
    assert "has no job variable 'gpus'" in refused.stderr
    served.process.suspend()  # Its server goes on, and its runner does not take the flow run.
    flow_run = served.trigger("audit", run="pooled")
    worker = [sys.executable, "-m", "prefect", "worker", "start", "--pool", "gpus", "--run-once"]
    subprocess.run(worker, env=environment, cwd=tmp_path)
    served.process.resume()
    assert "is sound" in served.outcome(flow_run)["message"]
