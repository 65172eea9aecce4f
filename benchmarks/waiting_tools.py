"""The tools of `tool_wait.py`, which wait for as long as the variable WAIT_SECONDS says."""

import asyncio
import os
import time


def wait() -> str:
    """Wait."""
    time.sleep(float(os.environ["WAIT_SECONDS"]))
    return "ok"


class Waiting:
    def reset(self, **_):
        pass

    async def wait(self) -> str:
        """Wait."""
        await asyncio.sleep(float(os.environ["WAIT_SECONDS"]))
        return "ok"
