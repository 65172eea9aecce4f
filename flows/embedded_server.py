"""The embedded Prefect server's process. It serves a socket that it is given, until its input closes.

The input closes when the parent asks or dies, however it dies, so the server is never left behind.
"""

import fcntl
import os
import signal
import socket
import sys
import threading
import time

GRACE_SECONDS = 5


def _stop_with_parent() -> None:
    while os.read(sys.stdin.fileno(), 1):
        pass
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(GRACE_SECONDS)
    os._exit(1)


def main() -> None:
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    import uvicorn
    from prefect.server.api.server import create_app
    from prefect.settings import get_current_settings

    # Two servers that create the database at once would break each other's migrations.
    home = get_current_settings().home
    home.mkdir(parents=True, exist_ok=True)
    starting = (home / "grpo-flow.lock").open("w")
    fcntl.flock(starting, fcntl.LOCK_EX)

    class Server(uvicorn.Server):
        async def startup(self, sockets: list[socket.socket] | None = None) -> None:
            await super().startup(sockets)
            starting.close()

    config = uvicorn.Config(create_app(ephemeral=True, final=True), log_level="error", lifespan="on")
    Server(config).run([socket.socket(fileno=int(sys.argv[1]))])


if __name__ == "__main__":
    main()
