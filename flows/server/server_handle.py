"""Starting and stopping a Prefect server of our own, on a socket that is already bound."""

import ipaddress
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress

import httpx
from prefect.settings import get_current_settings

from ...storage import GrpoFlowError

START_SECONDS = 300


class ServerHandle:
    """A Prefect server in a child process, which serves the socket `listener`.

    While the caller keeps the socket open, requests wait through a restart and are not refused.
    """

    def __init__(self, listener: socket.socket, *, ui: bool) -> None:
        self._listener = listener
        self._ui = ui
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 (`close` closes it)
        self._process: subprocess.Popen[bytes] | None = None
        host, port = listener.getsockname()[:2]
        host = "127.0.0.1" if ipaddress.ip_address(host).is_unspecified and ":" not in host else host
        self.address = f"http://{'[::1]' if host == '::' else f'[{host}]' if ':' in host else host}:{port}"

    def _environment(self) -> dict[str, str]:
        settings = get_current_settings()
        defaults = {
            "PREFECT_SERVER_UI_API_URL": "/api",  # This works under any host name, as in an SSH tunnel.
            "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(settings.home / "ui"),  # Keep it out of site-packages.
            "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
            # With all origins allowed, any web page could start a flow.
            "PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS": self.address,
            # By default every event of every task is a transaction, which SQLite cannot keep up with.
            "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_BATCH_SIZE": "500",
            "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_FLUSH_INTERVAL": "1",
            "PREFECT_SERVER_SERVICES_EVENT_PERSISTER_BATCH_SIZE": "500",
            "PREFECT_SERVER_SERVICES_SCHEDULER_LOOP_SECONDS": "10",
            "PREFECT_SERVER_CONCURRENCY_LEASE_STORAGE": "prefect.server.concurrency.lease_storage.filesystem",
        }
        return defaults | dict(os.environ) | settings.to_environment_variables(exclude_unset=True)

    def start(self) -> None:
        """Start the server's process without waiting for it. Call this again to replace a dead one."""
        descriptor = self._listener.fileno()
        arguments = [str(descriptor), "--ui"] if self._ui else [str(descriptor)]
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", f"{__package__}.server_process", *arguments],
            stdin=subprocess.PIPE,
            stdout=self._output,
            stderr=self._output,
            env=self._environment(),
            pass_fds=[descriptor],
            start_new_session=True,  # The server must survive Ctrl-C, to record the interruption.
        )

    def is_alive(self) -> bool:
        """Whether the server's process is running. It may not answer requests yet."""
        return self._process is not None and self._process.poll() is None

    def wait_until_healthy(self) -> None:
        """Wait until the server answers. Raise `GrpoFlowError` if it ends first or takes too long."""
        deadline = time.monotonic() + START_SECONDS
        while self.is_alive() and time.monotonic() < deadline:
            with suppress(httpx.TransportError):
                if httpx.get(f"{self.address}/api/health", timeout=1, trust_env=False).is_success:
                    return
            time.sleep(0.1)
        self._output.seek(0)
        last_words = "\n".join(self._output.read().decode(errors="replace").strip().splitlines()[-4:])
        cure = "" if self._ui else ", or add --direct to work without Prefect"
        raise GrpoFlowError(
            f"The Prefect server did not start:\n{last_words}\nCheck PREFECT_HOME and its disk{cure}."
        )

    def close(self) -> None:
        """Ask the server to stop, and kill it if it has not stopped after 10 seconds."""
        if self._process is not None:
            with suppress(subprocess.TimeoutExpired):
                self._process.communicate(timeout=10)  # This closes its input, which tells it to stop.
            self._process.kill()
            self._process.wait()
        self._output.close()
