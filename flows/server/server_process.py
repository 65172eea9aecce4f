"""The process of our own Prefect server. It serves a socket that it is given, until its input closes.

The input closes when the parent asks or dies, however it dies, so the server is never left behind.
"""

import fcntl
import os
import secrets
import signal
import socket
import sys
import threading
import time
from uuid import UUID

GRACE_SECONDS = 5


def _stop_with_parent() -> None:
    while os.read(sys.stdin.fileno(), 1):
        pass
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(GRACE_SECONDS)
    os._exit(1)


def _keep_artifacts_in_order() -> None:
    """Give each new artifact a lower id. The UI sorts them by id, which Prefect would draw at random."""
    from prefect.server.schemas.core import Artifact

    Artifact.model_fields["id"].default_factory = lambda: UUID(
        int=(2**64 - time.time_ns()) << 64 | secrets.randbits(64)
    )
    Artifact.model_rebuild(force=True)


def main() -> None:
    """Serve Prefect's API on the socket whose descriptor is the first argument. `--ui` adds the UI."""
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    import uvicorn
    from prefect.server.api.server import create_app
    from prefect.settings import get_current_settings
    from starlette.middleware.trustedhost import TrustedHostMiddleware

    from .busy_database import RepeatWhenBusy

    # Two servers that create the database at once would break each other's migrations.
    home = get_current_settings().home
    home.mkdir(parents=True, exist_ok=True)
    starting = (home / "grpo-flow.lock").open("w")
    fcntl.flock(starting, fcntl.LOCK_EX)

    class Server(uvicorn.Server):
        async def startup(self, sockets: list[socket.socket] | None = None) -> None:
            await super().startup(sockets)
            starting.close()

    _keep_artifacts_in_order()
    app = create_app(ephemeral="--ui" not in sys.argv, final=True)
    app.add_middleware(RepeatWhenBusy)
    listener = socket.socket(fileno=int(sys.argv[1]))
    if not get_current_settings().server.api.auth_string:
        # With no password, a web page could get in by pointing its own host name at loopback (DNS rebinding).
        # The last host is the name by which the server's own services, such as automations, call it.
        hosts = ["localhost", "[::1]", listener.getsockname()[0], "prefect-in-memory"]
        app.add_middleware(TrustedHostMiddleware, allowed_hosts=hosts)
    config = uvicorn.Config(app, log_level="error", lifespan="on", timeout_graceful_shutdown=2)
    Server(config).run([listener])


if __name__ == "__main__":
    main()
