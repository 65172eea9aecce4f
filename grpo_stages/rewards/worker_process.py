"""The child process of a `Worker`. It receives calls and sends back their results."""

import os
import pkgutil
import signal
import sys
from multiprocessing.connection import Connection
from types import GeneratorType
from typing import Any

from .problems import Problem


def _die_with_parent(connection: Connection) -> None:
    """Fork a watcher that kills this process group when the parent ends.

    The watcher is a process, because a thread could not run while a computation holds the interpreter lock.
    """
    if os.fork() == 0:
        connection.close()
        os.read(0, 1)
        os.killpg(0, signal.SIGKILL)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)


def _serve(connection: Connection, target: str, arguments: tuple[Any, ...]) -> tuple[str, Any]:
    """Make one call. A generator's items are sent one by one, and it waits until each has been stored."""
    try:
        result = pkgutil.resolve_name(target)(*arguments)
        if not isinstance(result, GeneratorType):
            return "returned", result
        for item in result:
            connection.send(("yielded", item))
            connection.recv()
        return "returned", None
    except BaseException as error:
        return "failed", Problem.of(error)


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
        reply = _serve(connection, target, arguments)
        sys.stdout.flush()
        connection.send(reply)


if __name__ == "__main__":
    main()
