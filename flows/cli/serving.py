"""`grpo-flow serve`: a Prefect server, unless one is configured, and a runner for our deployments."""

import asyncio
import ipaddress
import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import httpx
from prefect.client.orchestration import get_client
from prefect.runner import Runner
from prefect.settings import (
    PREFECT_API_AUTH_STRING,
    PREFECT_API_URL,
    get_current_settings,
    temporary_settings,
)

from ...grpo_stages.core.log import log
from ...storage import GrpoFlowError, UserError, first_line
from ..deployments import deployments
from ..interrupts import repeating_lost_interrupts
from ..server.backend import DEFAULT_PORT, require_server
from ..server.dead_runs import TAG, crash_killed_commands, mark_dead_runs_crashed
from ..server.run_names import RUNS_VARIABLE, runs_folder
from ..server.server_handle import ServerHandle

POLL_SECONDS = 2
SWEEP_SECONDS = 20


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise UserError(
            f"Cannot listen on {host}, port {port}: {first_line(error)}. "
            "Give another --port, or set PREFECT_API_URL to join a server that is running."
        ) from error


def _keep_running(server: ServerHandle, stopping: threading.Event) -> None:
    while not stopping.wait(0.5):
        if not server.is_alive():
            log.warning("The Prefect server has ended. Starting it again.")
            server.start()
            stopping.wait(10)


@contextmanager
def _own_server(host: str, port: int) -> Iterator[str]:
    """Run a Prefect server with its UI during the block, restarting it if it ends. Yield its address."""
    settings = get_current_settings()
    secret = settings.server.api.auth_string
    password = secret.get_secret_value() if secret else ""
    if not _is_loopback(host) and not password:
        raise UserError(
            f"Whoever can reach {host} could run code here, as a reward function. "
            "Set PREFECT_SERVER_API_AUTH_STRING to user:password, or leave --host out."
        )
    with _listen(host, port) as listener, closing(ServerHandle(listener, ui=True)) as server:
        server.start()
        server.wait_until_healthy()
        stopping = threading.Event()
        keeper = threading.Thread(target=_keep_running, args=(server, stopping), daemon=True)
        keeper.start()
        try:
            with temporary_settings(
                {PREFECT_API_URL: f"{server.address}/api", PREFECT_API_AUTH_STRING: password or None}
            ):
                yield server.address
        finally:
            stopping.set()
            keeper.join()


@contextmanager
def _server(host: str | None, port: int | None) -> Iterator[str]:
    settings = get_current_settings()
    if settings.api.url is None:
        with _own_server(host or "127.0.0.1", DEFAULT_PORT if port is None else port) as address:
            yield address
    elif host is not None or port is not None:
        raise UserError(
            f"PREFECT_API_URL names a server already ({settings.api.url}). Unset it, or drop --host "
            "and --port."
        )
    else:
        require_server()
        yield settings.ui_url or settings.api.url.removesuffix("/api")


def _front_page(address: str) -> str:
    """Return where the server sends a browser. It has two UIs, and redirects only from its front page."""
    with suppress(httpx.HTTPError):
        if get_current_settings().api.url == f"{address}/api":
            response = httpx.get(f"{address}/", headers={"Accept": "text/html"}, trust_env=False)
            return str(response.url.join(response.headers.get("location", ""))).rstrip("/")
    return address


async def _sweep() -> None:
    while True:
        with suppress(httpx.HTTPError):  # The server may be away.
            await asyncio.to_thread(crash_killed_commands)
        await asyncio.sleep(SWEEP_SECONDS)


async def _run_deployments(limit: int, address: str) -> None:
    runner = Runner(
        "grpo-flow", query_seconds=POLL_SECONDS, prefetch_seconds=0, limit=limit, pause_on_shutdown=False
    )
    mark_dead_runs_crashed()
    async with get_client() as client:
        known = {each.entrypoint: each for each in await client.read_deployments() if TAG in each.tags}
    ids = {}
    for deployment in deployments():
        if old := known.get(deployment.entrypoint):  # Keep what was set in the UI across a restart.
            deployment.parameters, deployment.paused = old.parameters, old.paused
        ids[deployment.name] = await runner.aadd_deployment(deployment)
    print(
        f"Serving {', '.join(ids)} at {address}\nRuns are kept in {runs_folder()}\n"
        f"Start one at {_front_page(address)}/deployments/deployment/{ids['train']}/run",
        flush=True,
    )
    sweeping = asyncio.create_task(_sweep())
    try:
        await runner.start()
    finally:
        sweeping.cancel()


def _answers() -> bool:
    try:
        require_server()
    except GrpoFlowError:
        return False
    return True


def serve(
    runs: str | Path | None = None, host: str | None = None, port: int | None = None, limit: int = 4
) -> None:
    """Register the deployments and run their flows, at most `limit` at a time, until interrupted.

    It starts a Prefect server on `host` and `port`, unless PREFECT_API_URL names one. If the server stops
    answering, it waits for the server to come back.
    """
    if limit < 1:
        raise UserError(f"--limit is {limit}, so nothing would run. Give 1 or more.")
    os.environ[RUNS_VARIABLE] = runs_folder(runs)
    with repeating_lost_interrupts(), _server(host, port) as address:
        while True:
            try:
                return asyncio.run(_run_deployments(limit, address))
            except Exception:
                if _answers():
                    raise
            log.warning("The Prefect server does not answer. Waiting for it.")
            while not _answers():
                time.sleep(POLL_SECONDS)
