"""Making many calls inside a worker, a few at a time."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Sequence
from functools import cache
from typing import Any

from .problems import Problem

event_loop = cache(asyncio.new_event_loop)  # It is reused, since a function may keep a client bound to it.


async def _settled(result: Awaitable[Any], seconds: float) -> Any:
    limit = asyncio.timeout(seconds)
    try:
        async with limit:
            return await result
    except (Exception, SystemExit) as error:
        return Problem(f"took more than {seconds:g} s", "slow") if limit.expired() else Problem.of(error)


def as_they_finish(
    calls: Sequence[Callable[[], Any]], limit: int, seconds: float
) -> Iterator[tuple[int, Any]]:
    """Yield each call's index with its result, or with its `Problem` if it fails.

    Up to `limit` async calls are under way at once, each for `seconds` at most. A new one starts only after
    the results that have arrived were taken, so a kill loses at most `limit` results.
    """
    running: dict[asyncio.Task[Any], int] = {}

    def finished() -> Iterator[tuple[int, Any]]:
        done, _ = event_loop().run_until_complete(asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED))
        for task in sorted(done, key=running.__getitem__):
            yield running.pop(task), task.result()

    for index, call in enumerate(calls):
        try:
            result = call()
        except Exception as error:
            result = Problem.of(error)
        if not isinstance(result, Awaitable):
            yield index, result
            continue
        running[event_loop().create_task(_settled(result, seconds))] = index
        if len(running) >= limit:
            yield from finished()
    while running:
        yield from finished()
