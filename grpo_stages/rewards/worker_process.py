"""The child process of a `Worker`. It receives calls and sends back their results."""

import os
import pkgutil
import signal
import sys
import traceback
from multiprocessing.connection import Connection
from pathlib import Path

_OURS = str(Path(__file__).parent)


def _die_with_parent(connection: Connection) -> None:
    """Fork a watcher that kills this process group when the parent ends.

    The watcher is a process, because a thread could not run while a computation holds the interpreter lock.
    """
    if os.fork() == 0:
        connection.close()
        os.read(0, 1)
        os.killpg(0, signal.SIGKILL)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)


def _describe(error: BaseException) -> str:
    if isinstance(error, SystemExit):
        return f"exited with code {error.code}"
    frames = traceback.extract_tb(error.__traceback__)[:]
    frames = [frame for frame in frames if not frame.filename.startswith((_OURS, "<"))]
    own = [
        frame for frame in frames if not frame.filename.startswith((sys.prefix, sys.base_prefix))
    ] or frames
    place = f" ({own[-1].filename}, line {own[-1].lineno})" if own else ""
    return f"raised {type(error).__name__}: {str(error)[:500]}{place}"


def main() -> None:
    """Answer calls until the connection closes. The first argument is the connection's file descriptor."""
    connection = Connection(int(sys.argv[1]))
    del sys.argv[1:]  # A user's module may parse them.
    _die_with_parent(connection)
    while True:
        try:
            target, arguments = connection.recv()
        except EOFError:
            return
        try:
            reply = True, pkgutil.resolve_name(target)(*arguments)
        except BaseException as error:
            reply = False, _describe(error)
        sys.stdout.flush()
        connection.send(reply)


if __name__ == "__main__":
    main()
