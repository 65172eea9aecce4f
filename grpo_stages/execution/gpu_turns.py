"""Making the runs of one machine take turns on a GPU, by a lock that the OS ends with its process."""

import fcntl
import gc
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ..config import Runtime
from ..core.log import log
from ..scaling.cluster import address_of

SHARE_VARIABLE = "GRPO_FLOW_SHARE_GPU"
LOCKS = Path("/tmp")  # Not TMPDIR, which may differ from run to run.
_users: Counter[str] = Counter()  # In this process, which must not wait for itself.


def gpus_of(runtime: Runtime) -> list[str]:
    """Return the ids of this machine's GPUs that a run will use. A Ray cluster hands out its own."""
    import torch

    if runtime.learner.device == "cpu" or (runtime.uses_ray and address_of(runtime)):
        return []
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    numbers = range(count if runtime.uses_ray else min(1, count))
    return sorted(str(torch.cuda.get_device_properties(number).uuid) for number in numbers)


@contextmanager
def _turn(gpu: str) -> Iterator[None]:
    path = LOCKS / f"grpo-flow-gpu-{gpu}.lock"
    with suppress(FileExistsError):
        os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o444))
        path.chmod(0o444)  # Other users' runs must be able to open it.
    with path.open() as file:
        try:
            if not _users[gpu]:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            log.warning(
                "Another run is using the GPU, so this one waits. With %s=1 it would start at once.",
                SHARE_VARIABLE,
            )
            fcntl.flock(file, fcntl.LOCK_EX)
        _users[gpu] += 1
        try:
            yield
        finally:
            _users[gpu] -= 1
            fcntl.flock(file, fcntl.LOCK_UN)  # A forked child would otherwise keep it.


@contextmanager
def turn_on_gpus(runtime: Runtime) -> Iterator[None]:
    """Wait until no other run uses this run's GPUs, and keep others waiting during the block."""
    import torch

    with ExitStack() as stack:
        for gpu in [] if os.environ.get(SHARE_VARIABLE) == "1" else gpus_of(runtime):
            stack.enter_context(_turn(gpu))
            stack.callback(torch.cuda.empty_cache)  # The process may live on, as a notebook does.
            stack.callback(gc.collect)
        yield
