"""Against real Prefect servers: the embedded one, and one started afterwards on the same database."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from functools import partial

import httpx
import psutil
import pytest
from processes import finish, start, wait_for
from runs import copy_round_0, ids, manifests
from served import until


@pytest.fixture(scope="module")
def embedded_runs(tmp_path_factory):
    """`whole` ran unbroken on the embedded server. `broken` got a Ctrl-C, and then a kill -9."""
    folder = tmp_path_factory.mktemp("embedded")
    assert finish(start("train", "tiny", "--run", folder / "whole", log=folder / "whole.log")) == 0
    copy_round_0(folder / "whole", folder / "broken")
    codes, children = [], []
    for number, address in [(signal.SIGINT, "round-001/step-0001"), (signal.SIGKILL, "round-002/step-0001")]:
        process = start("train", "tiny", "--run", folder / "broken", log=folder / f"{number.name}.log")
        wait_for((folder / "broken" / address).exists, process)
        children += psutil.Process(process.pid).children(recursive=True)
        os.killpg(process.pid, number)
        codes.append(finish(process))
    return folder, codes, children


@pytest.fixture(scope="module")
def server(embedded_runs):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "prefect", "server", "start", "--no-ui", "--port", str(port)]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, start_new_session=True)
    try:
        with httpx.Client(base_url=f"http://127.0.0.1:{port}/api", trust_env=False, timeout=30) as client:
            for _ in range(600):
                with suppress(httpx.TransportError):
                    if client.get("/health").is_success:
                        break
                time.sleep(0.2)
            yield client
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def flow_runs(server, name):
    query = {"flow_runs": {"name": {"any_": [name]}}, "sort": "START_TIME_ASC"}
    return server.post("/flow_runs/filter", json=query).json()


def tasks_of(server, flow_run):
    return server.post("/task_runs/filter", json={"flow_runs": {"id": {"any_": [flow_run["id"]]}}}).json()


def test_prefect_and_direct_runs_are_identical(embedded_runs, tiny_run):
    assert ids(embedded_runs[0] / "whole") == ids(tiny_run)


def test_every_stage_is_a_recorded_task_with_its_inputs_as_edges(embedded_runs, server):
    (flow_run,) = flow_runs(server, "whole")
    tasks = {task["name"]: task for task in tasks_of(server, flow_run)}
    names = {task["id"]: name for name, task in tasks.items()}
    stored = manifests(embedded_runs[0] / "whole")
    assert len(tasks) == len(stored) + 3  # And the mid-round checkpoints, which have since gone.
    assert {each["state_name"] for each in [flow_run, *tasks.values()]} == {"Completed"}
    for address, content in stored.items():
        edges = {names[edge["id"]] for edge in tasks[address]["task_inputs"]["inputs"]}
        assert edges == {link["address"] for link in content["inputs"].values()}
    logs = server.post("/logs/filter", json={"logs": {"flow_run_id": {"any_": [flow_run["id"]]}}}).json()
    assert any("Sampling with torch" in log["message"] for log in logs)


def test_ctrl_c_is_recorded_and_no_server_outlives_its_command(embedded_runs, server):
    folder, codes, children = embedded_runs
    assert codes == [130, -signal.SIGKILL], (folder / "SIGINT.log").read_text()
    assert "Traceback" not in (folder / "SIGINT.log").read_text()
    assert flow_runs(server, "broken")[0]["state_name"] == "Crashed"
    assert len(children) >= 2
    for child in psutil.wait_procs(children, timeout=10)[1]:
        assert child.status() == psutil.STATUS_ZOMBIE


def test_a_resume_on_a_configured_server_makes_tasks_only_of_what_is_left(
    embedded_runs, server, tiny_run, monkeypatch
):
    run, log = embedded_runs[0] / "broken", embedded_runs[0] / "resumed.log"
    done = set(ids(run))
    monkeypatch.setenv("PREFECT_API_URL", str(server.base_url).rstrip("/"))
    assert finish(start("train", "tiny", "--run", run, log=log)) == 0
    assert "embedded Prefect" not in log.read_text()
    assert ids(run) == ids(tiny_run)
    names = {task["name"] for task in tasks_of(server, flow_runs(server, "broken")[-1])}
    assert names
    assert not names & done
    killed = flow_runs(server, "broken")[1]
    assert (killed["state_name"], "was killed" in killed["state"]["message"]) == ("Crashed", True)
    assert "Running" not in {task["state_name"] for task in tasks_of(server, killed)}

    assert finish(start("advance", run, "--rounds", 1, log=log)) == 0
    assert flow_runs(server, "broken")[-1]["parameters"]["rounds"] == 1
    assert json.loads((run / "run.json").read_text())["rounds"] == 4


@pytest.mark.slow
def test_a_long_run_records_every_task_in_subflows(server, small, tmp_path, monkeypatch):
    monkeypatch.setenv("PREFECT_API_URL", str(server.base_url).rstrip("/"))
    settings = [*small, "rounds=1", "steps_per_round=52", "prompts_per_step=1", "sampling.max_new_tokens=2"]
    settings += ["overlap.lag=1", "checkpoint.every_steps=0"]
    assert (
        finish(start("train", "tiny", "--run", tmp_path / "long", "--set", *settings, log=tmp_path / "log"))
        == 0
    )
    (parent,) = flow_runs(server, "long")
    query = {"flow_runs": {"parent_flow_run_id": {"any_": [parent["id"]]}}, "sort": "START_TIME_ASC"}
    subflows = server.post("/flow_runs/filter", json=query).json()
    assert [each["name"] for each in subflows] == ["round 1, steps 1 to 50", "round 1, steps 51 to 52"]
    assert {each["state_name"] for each in [parent, *subflows]} == {"Completed"}
    completed = {"state": {"type": {"any_": ["COMPLETED"]}}, "name": {"like_": "round-"}}
    everywhere = {"flow_runs": {"id": {"any_": [each["id"] for each in [parent, *subflows]]}}}
    count = partial(server.post, "/task_runs/count", json=everywhere | {"task_runs": completed})
    until(lambda: count().json() == len(ids(tmp_path / "long")))
    assert len(tasks_of(server, subflows[1])) == 2 * 5 + 5


def test_a_mistake_inside_a_task_is_one_message(server, tmp_path, monkeypatch):
    monkeypatch.setenv("PREFECT_API_URL", str(server.base_url).rstrip("/"))
    log = tmp_path / "log"
    assert (
        finish(start("train", "tiny", "--run", tmp_path / "wrong", "--set", "data.train=no.jsonl", log=log))
        == 2
    )
    assert log.read_text().count("no.jsonl") == 1
    assert "Traceback" not in log.read_text()
    assert flow_runs(server, "wrong")[0]["state_name"] == "Failed"


def test_a_server_that_is_down_is_explained(tmp_path, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("PREFECT_API_URL", f"http://127.0.0.1:{closed.getsockname()[1]}/api")
        assert finish(start("train", "tiny", "--run", tmp_path / "run", log=tmp_path / "log")) == 2
    assert "does not answer" in (tmp_path / "log").read_text()
