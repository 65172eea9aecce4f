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
    """Like Prefect's client, it asks again when the server's SQLite is busy or a connection has closed."""

    def handle_request(self, request):
        for _ in range(20):
            with suppress(httpx.RemoteProtocolError, httpx.ReadError):
                response = super().handle_request(request)
                if response.status_code != 503:
                    return response
                response.close()
            time.sleep(0.5)
        return super().handle_request(request)


class Served:
    def __init__(self, folder):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.folder, self.runs, self.url = folder, folder / "runs", f"http://127.0.0.1:{self.port}"
        self.api = httpx.Client(base_url=f"{self.url}/api", trust_env=False, timeout=120, transport=Patient())

    def start(self, *options):
        log = self.folder / "serve.log"
        with log.open("w") as file:
            self.process = psutil.Popen(
                [sys.executable, "-m", "grpo_flow.flows.cli", "serve", "--port", str(self.port), *options],
                cwd=self.folder,
                env=os.environ | {"PREFECT_HOME": str(self.folder / "prefect")},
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

    def artifacts(self, flow_run):
        query = {"artifacts": {"flow_run_id": {"any_": [flow_run]}}, "sort": "CREATED_DESC"}
        return self.api.post("/artifacts/filter", json=query).json()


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
        page = browser.new_page(viewport={"width": 1400, "height": 1000})
        page.set_default_timeout(60_000)
        page.requested = []
        page.on("request", lambda request: page.requested.append(request.url))
        yield page
        browser.close()
