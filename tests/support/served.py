"""`grpo-flow serve` in a real process, and a browser to look at it with."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import httpx
import psutil
import pytest

ENDED = ("COMPLETED", "FAILED", "CRASHED", "CANCELLED")
HOSTILE = (
    "<script>window.ran=1</script> <img src=/x.png onerror=window.ran=1> ![a](/x.png) **b** `c` 2*3*4 <think>"
)


def until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.2)
    return result


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Patient(httpx.HTTPTransport):
    """Like a browser, it asks again when the server has closed a connection that was kept open."""

    def handle_request(self, request):
        for _ in range(20):
            with suppress(httpx.RemoteProtocolError, httpx.ReadError):
                return super().handle_request(request)
            time.sleep(0.5)
        return super().handle_request(request)


class Served:
    """With `PREFECT_API_URL` in its `environment`, it joins that server and starts none."""

    def __init__(self, folder, **environment):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.folder, self.runs = folder, folder / "runs"
        self.environment = {"PREFECT_HOME": str(folder / "prefect")} | environment
        self.url = environment.get("PREFECT_API_URL", f"http://127.0.0.1:{self.port}").removesuffix("/api")
        self.api = httpx.Client(base_url=f"{self.url}/api", trust_env=False, timeout=120, transport=Patient())

    def start(self, *options):
        self.log = log = self.folder / "serve.log"
        port = [] if "PREFECT_API_URL" in self.environment else ["--port", str(self.port)]
        with log.open("w") as file:
            self.process = psutil.Popen(
                [sys.executable, "-m", "grpo_flow.flows.cli", "serve", *port, *options],
                cwd=self.folder,
                env=os.environ | self.environment,
                stdout=file,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        until(lambda: self.url in log.read_text() or self.process.poll() is not None)
        assert self.process.poll() is None, log.read_text()

    def children(self, word=""):
        found = []
        for child in self.process.children(recursive=True):
            with suppress(psutil.Error):
                found += [child] if word in " ".join(child.cmdline()) else []
        return found

    def stop(self, number=signal.SIGTERM):
        """Returns the processes that it had."""
        children = self.children()
        self.process.send_signal(number)
        self.process.wait(120)
        return children

    def deployment(self, name):
        return self.api.get(f"/deployments/name/{name}/{name}").json()

    def trigger(self, name, **parameters):
        path = f"/deployments/{self.deployment(name)['id']}/create_flow_run"
        return self.api.post(path, json={"parameters": parameters}).raise_for_status().json()["id"]

    def state(self, flow_run):
        return self.api.get(f"/flow_runs/{flow_run}").json()["state"]

    def outcome(self, flow_run):
        until(lambda: self.state(flow_run)["type"] in ENDED)
        return self.state(flow_run)

    def set_state(self, flow_run, kind, name):
        """As the UI's Cancel and Retry buttons do."""
        body = {"state": {"type": kind, "name": name}, "force": kind == "SCHEDULED"}
        self.api.post(f"/flow_runs/{flow_run}/set_state", json=body).raise_for_status()

    def logs(self, flow_run):
        return self.api.post("/logs/filter", json={"logs": {"flow_run_id": {"any_": [flow_run]}}}).json()

    def artifacts(self, flow_run):
        query = {"artifacts": {"flow_run_id": {"any_": [flow_run]}}, "sort": "CREATED_DESC"}
        return self.api.post("/artifacts/filter", json=query).json()


def command(served, *arguments):
    whole = [sys.executable, "-m", "grpo_flow.flows.cli", *map(str, arguments), "--port", str(served.port)]
    return subprocess.run(whole, cwd=served.folder, capture_output=True, text=True)


@contextmanager
def open_page():
    """A page of headless Chromium, with `page.requested`: every address that it asked for."""
    playwright = pytest.importorskip("playwright.sync_api")
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or pytest.skip("no Chromium")
    with playwright.sync_playwright() as driver:
        arguments = [
            "--disable-gpu",
            "--disable-quic",
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        ]
        browser = driver.chromium.launch(executable_path=chromium, args=arguments)
        page = browser.new_page(viewport={"width": 1280, "height": 1000})
        page.set_default_timeout(60_000)
        page.requested, page.problems = [], []
        page.on("pageerror", lambda error: page.problems.append(error.message))
        page.on("console", lambda message: message.type == "error" and page.problems.append(message.text))
        page.on("request", lambda request: page.requested.append(request.url))
        yield page
        browser.close()
