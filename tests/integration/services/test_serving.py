"""The forms, pages and server of `grpo-flow serve`. The browser tests need Playwright and Chromium."""

import json
import re
import shutil
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from runs import ids, manifests, table, write_jsonl
from served import HOSTILE, Served, command, until

from grpo_flow.flows.api import export_labels, report
from grpo_flow.storage import read_status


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
def test_two_policies_are_compared_from_the_form(served, page, tiny_run):
    shutil.copytree(tiny_run, served.runs / "compared")
    flow_run = submit(page, served, "evaluate", model="compared", at="round-000 last")
    assert "The second differs in accuracy by" in served.outcome(flow_run)["message"]
    show_artifact(page, served, flow_run, "compared-evaluation")
    page.get_by_text(f"{read_status(tiny_run).rounds[-1].heldout_accuracy:.1%} (").first.wait_for()


def test_other_web_pages_cannot_reach_the_server(served):
    asked = {"Origin": "http://example.com", "Access-Control-Request-Method": "POST"}
    assert "access-control-allow-origin" not in served.api.options("/flows/filter", headers=asked).headers
    assert served.api.get("/health", headers={"Host": "example.com"}).status_code == 400


def test_a_taken_port_and_an_open_address_without_a_password_are_refused(served):
    for arguments, cure in [([], "--port"), (["--host", "0.0.0.0"], "PREFECT_SERVER_API_AUTH_STRING")]:
        result = command(served, "serve", *arguments)
        assert (result.returncode, cure in result.stderr) == (2, True)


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
