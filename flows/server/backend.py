"""The Prefect server a command runs against: the user's, or else an embedded one.

Prefect's own temporary server drops task records at exit and outlives a `kill -9`, so we start ours.
It uses the same database, so its runs show in any server started later.
"""

import os
import socket
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from contextvars import copy_context
from importlib import import_module

import httpx
from prefect import tags
from prefect.client.orchestration import get_client
from prefect.events.worker import EventsWorker
from prefect.logging.handlers import APILogWorker
from prefect.settings import (
    PREFECT_API_URL,
    PREFECT_FLOWS_HEARTBEAT_FREQUENCY,
    get_current_settings,
    temporary_settings,
)

from ...grpo_stages.core.log import log
from ...storage import UserError, first_line
from .dead_runs import HEARTBEAT_SECONDS, TAG, crash_killed_commands, machine_tag, mark_dead_runs_crashed
from .server_handle import ServerHandle

DEFAULT_PORT = 4200
RECORD_SECONDS = 60


def _wait_for_records() -> None:
    """Wait, up to a time limit, until the server has recorded the end of every task that was started.

    Task states travel as events, which the server writes to its database some time later.
    """
    APILogWorker.drain_all(timeout=RECORD_SECONDS)
    EventsWorker.drain_all(timeout=RECORD_SECONDS)
    ended = {"state": {"type": {"any_": ["COMPLETED", "FAILED", "CRASHED", "CANCELLED"]}}}
    query = {"flow_runs": {"id": {"any_": list(set(tasks_started))}}, "task_runs": ended}
    expected, deadline = len(tasks_started), time.monotonic() + RECORD_SECONDS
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
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        closing(ServerHandle(listener, ui=False)) as server,
    ):
        server.start()
        listener.close()
        # Importing torch takes seconds, so it is done while the server starts.
        import_module("grpo_flow.grpo_stages.engines.training.learner")
        server.wait_until_healthy()
        with temporary_settings({PREFECT_API_URL: f"{server.address}/api"}):
            try:
                yield
            finally:
                # In a notebook's event loop, Prefect's functions would return coroutines and not wait.
                with suppress(httpx.HTTPError), ThreadPoolExecutor(1) as pool:
                    pool.submit(copy_context().run, _wait_for_records).result()


def require_server(cure: str = "Start it, or unset PREFECT_API_URL.") -> None:
    """Raise `UserError` unless the configured Prefect server answers. `cure` is the message's advice."""
    with get_client(sync_client=True) as client:
        try:
            client.hello().raise_for_status()
        except httpx.HTTPError as error:
            if isinstance(error, httpx.HTTPStatusError) and error.response.status_code in (401, 403):
                cure = "Set PREFECT_API_AUTH_STRING, or for Prefect Cloud PREFECT_API_KEY."
            raise UserError(
                f"The Prefect server at {client.api_url} does not answer ({first_line(error)}). {cure}"
            ) from error


def served_api(port: int | None) -> AbstractContextManager[object]:
    """Point Prefect's clients at the server of `grpo-flow serve`, or without a port at PREFECT_API_URL."""
    url = get_current_settings().api.url if port is None else None
    return temporary_settings({PREFECT_API_URL: url or f"http://127.0.0.1:{port or DEFAULT_PORT}/api"})


@contextmanager
def prefect_backend(run: str) -> Iterator[None]:
    """Provide a Prefect server to a command that holds the lock of `run`: the user's, or an embedded one."""
    with ExitStack() as stack:
        if is_embedded := get_current_settings().api.url is None:
            stack.enter_context(_embedded_server())
        else:
            require_server("Start it, unset PREFECT_API_URL, or add --direct.")
        # Prefect has missed our default if it was imported first, and the automation would see too few beats.
        heartbeat = os.environ.get("PREFECT_FLOWS_HEARTBEAT_FREQUENCY", HEARTBEAT_SECONDS)
        stack.enter_context(temporary_settings({PREFECT_FLOWS_HEARTBEAT_FREQUENCY: heartbeat}))
        with suppress(httpx.HTTPError):  # A server may not allow this, which is no reason not to train.
            crash_killed_commands(run)
            if not is_embedded:
                mark_dead_runs_crashed()
        with tags(TAG, machine_tag()):
            yield


# The flow run's id for each task that has started. The embedded server stays up until it has recorded them.
tasks_started: list[str] = []
