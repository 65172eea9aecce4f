"""`grpo-flow serve` with its real server, runner and UI. The browser tests need Playwright and Chromium."""

import json
import os
import re
import shutil
import signal
import sqlite3
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import psutil
import pytest
from processes import start
from runs import ids, manifests, table, write_jsonl
from served import HOSTILE, Served, is_gone, until

from grpo_flow.flows.api import advance, export_labels, fork, report, train
from grpo_flow.grpo_stages.data.readers.tasks import generate
from grpo_flow.storage import read_status


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    server = Served(tmp_path_factory.mktemp("served"))
    server.start()
    yield server
    children = server.stop()
    until(lambda: all(map(is_gone, children)), 30)


def command(served, *arguments):
    whole = [sys.executable, "-m", "grpo_flow.flows.cli", *map(str, arguments), "--port", str(served.port)]
    return subprocess.run(whole, cwd=served.folder, capture_output=True, text=True)


def submit(page, served, deployment, **fields):
    printed = served.log.read_text().partition("Start one at ")[2].split()[0]
    page.goto(printed.replace(served.deployment("train")["id"], served.deployment(deployment)["id"]))
    for name, value in fields.items():
        page.get_by_label(re.compile(rf"^{name}( \(Optional\))?$")).fill(value)
    page.wait_for_timeout(1000)  # The form takes its fields in after a pause.
    with page.expect_response("**/create_flow_run") as response:
        page.get_by_role("button", name="Submit").click()
    assert response.value.ok, response.value.text()
    return response.value.json()["id"]


def show_artifact(page, served, flow_run, key):
    newest = next(each for each in served.artifacts(flow_run) if each["key"][:-7] == key)
    page.goto(f"{served.url}/v2/artifacts/artifact/{newest['id']}")


def scrolls_sideways(page):
    page.locator("table").first.wait_for()
    return page.locator("table").first.evaluate(
        "table => document.documentElement.scrollWidth > innerWidth"
        " || table.offsetWidth > table.parentNode.clientWidth + 1"
    )


def test_tiny_is_trained_and_a_stage_rerun_from_the_forms(served, page, tiny_run):
    flow_run = submit(page, served, "train", run="first", rounds="3", learning_rate="0.0002")
    assert served.outcome(flow_run)["name"] == "Completed"
    assert ids(served.runs / "first") == ids(tiny_run)
    status, message = read_status(tiny_run), served.state(flow_run)["message"]
    assert f"held-out accuracy {status.rounds[-1].heldout_accuracy:.1%}" in message
    assert status.weights_digest[:16] in message
    lines = "\n".join(each["message"] for each in served.logs(flow_run))
    assert status.weights_digest in lines
    assert re.search(r"Step 5 of 12, 0:\d\d:\d\d left: reward \S+, train accuracy \d+%", lines)
    rounds = [f"first-round-00{n}-{what}" for n in (1, 2, 3) for what in ("groups", "summary")]
    until(lambda: len(served.api.get(f"/flow_runs/{flow_run}/graph-v2").json()["nodes"]) == 84)
    with page.expect_response("**/graph-v2*") as graph:
        page.goto(f"{served.url}/v2/runs/flow-run/{flow_run}")
    nodes = {node["label"].split(" - ")[-1]: node for _, node in graph.value.json()["nodes"]}
    assert len({parent["id"] for parent in nodes["round-001/step-0002/update"]["parents"]}) == 4
    page.locator("canvas").first.wait_for()
    page.get_by_role("tab", name="Artifacts").click()
    for text in ("Summary after round 3", "Sample groups of round 1", "Finished at step 12 of 12"):
        page.get_by_text(text).first.wait_for()
    titles = page.get_by_role("heading", name="first-").all_inner_texts()
    assert [title[:-7] for title in titles] == ["first-progress", *rounds]
    show_artifact(page, served, flow_run, "first-round-002-groups")
    assert not scrolls_sideways(page)
    show_artifact(page, served, flow_run, "first-round-003-summary")
    assert not scrolls_sideways(page)
    assert page.get_by_alt_text("Plots of the run").evaluate(
        "image => image.decode().then(() => image.width)"
    )

    address = "round-002/step-0001/score"
    flow_run = submit(
        page, served, "rerun", run="first", address=address, into="again", overrides="rewards.0.weight=2"
    )
    assert served.outcome(flow_run)["message"] == "The output differs."
    assert list(manifests(served.runs / "again")) == [address]
    show_artifact(page, served, flow_run, "again-difference")
    page.get_by_text("scores.parquet, reward").first.wait_for()
    assert all(url.startswith((served.url, "data:", "blob:")) for url in page.requested)


def test_a_models_markup_stays_text_in_the_ui_and_the_report(served, page, tmp_path):
    rows = [{"prompt": f"{HOSTILE[:40]} {n}", "answer": "1", "solution": HOSTILE} for n in range(8)]
    overrides = (
        f"data={{train: {write_jsonl(tmp_path / 'hostile.jsonl', rows)}}} sft.steps=120 sft.batch_size=2 "
        "reward_model=null rewards=[{kind: length}] evaluation.max_prompts=0 steps_per_round=1 "
        "prompts_per_step=1 "
        "sampling={max_new_tokens: 120, temperature: 0.01, max_logprob_gap: 1}"
    )
    flow_run = served.trigger("train", run="hostile", rounds=1, group_size=2, overrides=overrides)
    assert served.outcome(flow_run)["name"] == "Completed"
    assert set(table(served.runs / "hostile", "round-001/step-0001/sample/rollouts").completion) == {HOSTILE}
    refused = served.trigger("audit", run=HOSTILE)  # Text also reaches a state's message, and the log.
    assert served.outcome(refused)["name"] == "Failed"

    def stays_text():
        page.get_by_text(HOSTILE).locator("visible=true").first.wait_for()
        assert page.evaluate("window.ran") is None
        assert not any(url.endswith("x.png") for url in page.requested)

    show_artifact(page, served, flow_run, "hostile-round-001-groups")
    stays_text()
    assert not scrolls_sideways(page)
    for tab in ("Details", "Logs"):
        page.goto(f"{served.url}/v2/runs/flow-run/{refused}?tab={tab}")
        stays_text()
    named = shutil.copytree(served.runs / "hostile", tmp_path / "<img src=x.png> $a^$")
    page.goto("about:blank")  # The UI goes on asking its server for news.
    page.requested.clear()
    page.goto(report([named, served.runs / "hostile"], tmp_path / "report.html").as_uri())
    stays_text()
    page.get_by_role("heading", name=named.name, level=1).wait_for()
    assert all(url.startswith(("file:", "data:")) for url in page.requested)


def test_a_mistake_in_a_form_or_in_a_stage_is_one_red_line(served, tiny_run):
    shutil.copytree(tiny_run, served.runs / "known")
    mistakes = {
        served.trigger("advance", run="knwon"): r"There is no run 'knwon'\. The runs are: .*known",
        served.trigger("train", run="wrong", overrides="data.train=no.jsonl"): r"no\.jsonl",
    }
    for flow_run, words in mistakes.items():
        state = served.outcome(flow_run)
        assert state["name"] == "Failed" and re.search(words, state["message"])
        until(lambda run=flow_run: any(each["level"] >= 40 for each in served.logs(run)))
    until(lambda: not served.children("engine"))
    for flow_run in mistakes:
        red = [each["message"] for each in served.logs(flow_run) if each["level"] >= 40]
        assert red == [served.state(flow_run)["message"]] and "\n" not in red[0]


@pytest.mark.slow
def test_a_schedule_with_a_mistyped_run_pauses_itself(served):
    assert "pauses itself" in command(served, "schedule", "typo", "--every", "5s").stderr
    until(lambda: not served.deployment("advance")["schedules"][0]["active"])
    assert command(served, "schedule", "typo", "--remove").returncode == 0
    query = {"flow_runs": {"name": {"any_": ["typo"]}, "state": {"type": {"any_": ["FAILED"]}}}}
    (tick, *_) = until(lambda: served.api.post("/flow_runs/filter", json=query).json())
    assert "There is no run 'typo'" in tick["state"]["message"]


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


def test_no_request_is_lost_to_a_busy_database(served):
    stopping = threading.Event()

    def write():
        with closing(
            sqlite3.connect(served.folder / "prefect/prefect.db", 60, isolation_level=None)
        ) as database:
            database.execute("CREATE TABLE IF NOT EXISTS noise (number)")
            while not stopping.wait(0.02):
                database.execute("INSERT INTO noise VALUES (1)")

    path = f"/deployments/{served.deployment('audit')['id']}/create_flow_run"
    later = {"type": "SCHEDULED", "state_details": {"scheduled_time": "2099-01-01T00:00:00Z"}}
    body = {"parameters": {"run": "later"}, "state": later, "tags": ["later"]}
    with ThreadPoolExecutor(5) as pool:
        writer = pool.submit(write)
        try:
            codes = list(pool.map(lambda _: served.api.post(path, json=body).status_code, range(40)))
        finally:
            stopping.set()
        writer.result()
    assert set(codes) == {201}
    assert served.api.post("/flow_runs/count", json={"flow_runs": {"tags": {"all_": ["later"]}}}).json() == 40


@pytest.mark.slow
def test_a_server_with_a_password_needs_it_and_another_serve_can_join_it(tiny_run, tmp_path, page):
    (tmp_path / "joined").mkdir()
    own = Served(tmp_path, PREFECT_SERVER_API_AUTH_STRING="me:secret")
    joined = Served(
        tmp_path / "joined", PREFECT_API_URL=f"{own.url}/api", PREFECT_API_AUTH_STRING="me:secret"
    )
    own.start()
    try:
        assert own.api.post("/flows/filter").status_code == 401
        refused = command(own, "schedule", "any", "--every", "1d")
        assert (refused.returncode, "PREFECT_API_AUTH_STRING" in refused.stderr) == (2, True)
        own.api.auth = joined.api.auth = ("me", "secret")
        page.goto(own.url)
        page.locator("input[type=password]").fill("me:secret")
        page.keyboard.press("Enter")
        page.get_by_role("link", name="Deployments").first.wait_for()

        own.process.suspend()  # Its server goes on, and only the other runner takes flow runs.
        shutil.copytree(tiny_run, joined.runs / "theirs")
        joined.start()
        try:
            assert not joined.children("server_process")
            assert "is sound" in own.outcome(submit(page, joined, "audit", run="theirs"))["message"]
        finally:
            joined.stop()
    finally:
        own.process.resume()
        own.stop()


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
def test_two_policies_are_compared_from_the_form(served, page, tiny_run):
    shutil.copytree(tiny_run, served.runs / "compared")
    flow_run = submit(page, served, "evaluate", model="compared", at="round-000 last")
    assert "The second differs in accuracy by" in served.outcome(flow_run)["message"]
    show_artifact(page, served, flow_run, "compared-evaluation")
    page.get_by_text(f"{read_status(tiny_run).rounds[-1].heldout_accuracy:.1%} (").first.wait_for()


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


def test_other_web_pages_cannot_reach_the_server(served):
    asked = {"Origin": "http://example.com", "Access-Control-Request-Method": "POST"}
    assert "access-control-allow-origin" not in served.api.options("/flows/filter", headers=asked).headers
    assert served.api.get("/health", headers={"Host": "example.com"}).status_code == 400


def test_a_taken_port_and_an_open_address_without_a_password_are_refused(served):
    for arguments, cure in [([], "--port"), (["--host", "0.0.0.0"], "PREFECT_SERVER_API_AUTH_STRING")]:
        result = command(served, "serve", *arguments)
        assert (result.returncode, cure in result.stderr) == (2, True)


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


@pytest.mark.slow
def test_a_run_that_waits_for_labels_is_suspended_skipped_and_resumed(served, page, small, tmp_path):
    overrides = " ".join([*small, "judge={kind: human}", "labels.share=0.5", "evaluation.max_prompts=0"])
    flow_run, run = (
        served.trigger("train", run="people", rounds=1, overrides=overrides),
        served.runs / "people",
    )

    def label(name, address):
        until(
            lambda: (
                served.state(flow_run)["name"] == "Suspended"
                and address in (read_status(run).waiting_for or "")
            )
        )
        export_labels(run, tmp_path / name)
        rows = [json.loads(line) for line in (tmp_path / name).read_text().splitlines()]
        return write_jsonl(tmp_path / name, [row | {"label": number % 2} for number, row in enumerate(rows)])

    first = label("first.jsonl", "round-000/label")
    page.goto(f"{served.url}/v2/runs/flow-run/{flow_run}")
    page.get_by_text("Suspended").first.wait_for()
    skipped = served.outcome(served.trigger("advance", run="people"))
    assert (skipped["name"], "waits for" in skipped["message"]) == ("Skipped", True)
    assert "has been resumed" in command(served, "labels", "import", run, first).stdout
    assert command(served, "labels", "import", run, label("second.jsonl", "round-001/")).returncode == 0
    assert served.outcome(flow_run)["message"].startswith("1 round done.")
    states = served.api.post("/task_runs/filter", json={"flow_runs": {"id": {"any_": [flow_run]}}}).json()
    assert {each["state_name"] for each in states} == {"Completed", "Waiting"}
