"""The Prefect server a command runs against: the user's, or else an embedded one.

Prefect's own temporary server drops task records at exit and outlives a `kill -9`, so we start ours.
It uses the same database, so its runs show in any server started later.
"""

import logging
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import IO

import httpx
from prefect.client.orchestration import get_client
from prefect.events.worker import EventsWorker
from prefect.logging.handlers import APILogWorker
from prefect.settings import PREFECT_API_URL, get_current_settings, temporary_settings

from grpo_flow.flows.training import tasks_started
from grpo_flow.storage.errors import GrpoFlowError, UserError, first_line

log = logging.getLogger("grpo_flow")

START_SECONDS = 300
RECORD_SECONDS = 60


def _wait_until_healthy(url: str, server: subprocess.Popen[bytes], output: IO[bytes]) -> None:
    deadline = time.monotonic() + START_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(httpx.TransportError):
            if httpx.get(f"{url}/health", timeout=1, trust_env=False).is_success:
                return
        time.sleep(0.1)
    output.seek(0)
    last_words = "\n".join(output.read().decode(errors="replace").strip().splitlines()[-4:])
    raise GrpoFlowError(
        f"The embedded Prefect server did not start:\n{last_words}\n"
        "Check PREFECT_HOME and its disk, or add --direct to train without Prefect."
    )


def _wait_for_records() -> None:
    """Task states travel as events, which the server writes in its own time."""
    APILogWorker.drain_all(timeout=RECORD_SECONDS)
    EventsWorker.drain_all(timeout=RECORD_SECONDS)
    ended = {"state": {"type": {"any_": ["COMPLETED", "FAILED", "CRASHED", "CANCELLED"]}}}
    query = {"flow_runs": {"id": {"any_": list(tasks_started)}}, "task_runs": ended}
    expected, deadline = sum(tasks_started.values()), time.monotonic() + RECORD_SECONDS
    tasks_started.clear()
    with get_client(sync_client=True) as client:
        while expected and client.request("POST", "/task_runs/count", json=query).json() < expected:
            if time.monotonic() > deadline:
                log.warning("Prefect has not recorded every task. The run folder is complete all the same.")
                return
            time.sleep(0.1)


@contextmanager
def _embedded_server() -> Iterator[None]:
    log.info("Starting an embedded Prefect server, because PREFECT_API_URL is not set.")
    environment = os.environ | get_current_settings().to_environment_variables(exclude_unset=True)
    with socket.create_server(("127.0.0.1", 0)) as listener, tempfile.TemporaryFile() as output:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/api"
        server = subprocess.Popen(
            [sys.executable, "-P", "-m", "grpo_flow.flows.embedded_server", str(listener.fileno())],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            env=environment,
            pass_fds=[listener.fileno()],
            start_new_session=True,  # Ctrl-C must leave it up, to record the interruption.
        )
        listener.close()
        try:
            import_module(
                "grpo_flow.grpo_stages.engines.learner"
            )  # Seconds of torch, while the server starts.
            _wait_until_healthy(url, server, output)
            with temporary_settings({PREFECT_API_URL: url}):
                try:
                    yield
                finally:
                    with suppress(httpx.HTTPError):
                        _wait_for_records()
        finally:
            with suppress(subprocess.TimeoutExpired):
                server.communicate(timeout=10)  # Closes its input, which is its signal to stop.
            server.kill()
            server.wait()


@contextmanager
def prefect_backend() -> Iterator[None]:
    url = get_current_settings().api.url
    if url is None:
        with _embedded_server():
            yield
        return
    with get_client(sync_client=True) as client:
        if error := client.api_healthcheck():
            raise UserError(
                f"The Prefect server at {url} does not answer ({first_line(error)}). "
                "Start it, unset PREFECT_API_URL, or add --direct."
            )
    yield
