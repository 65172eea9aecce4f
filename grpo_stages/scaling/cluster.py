"""Joining a Ray cluster, or starting one that listens on loopback and contacts nothing."""

import atexit
import logging
import os
import secrets
import shutil
import signal
import site
import socket
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ...storage import GrpoFlowError, UserError, first_line
from ..config import Runtime
from .layout import slots

JOINING = "Set ray.address to `auto` or to the head node's HOST:PORT, and run this on a node of that cluster."


def require_ray() -> None:
    """Raise a `UserError` that says how to install Ray, if it is not installed."""
    if find_spec("ray") is None:
        raise UserError(
            'More than one process needs Ray. Run pip install ".[ray]", or set learner.processes=1 and leave '
            "out sampling.replicas, sampling.devices, sampling.vllm.tensor_parallel_size and ray.address."
        )


def address_of(runtime: Runtime) -> str | None:
    """Return the address of the cluster to join, or None to start a local one.

    Ray's own default would join whichever cluster it last saw.
    """
    address = runtime.ray.address or os.environ.get("RAY_ADDRESS")
    if not address or address == "local":
        return None
    host, _, port = address.rpartition(":")
    if address != "auto" and ("/" in host or not (host and port.isdecimal() and 0 < int(port) < 2**16)):
        raise UserError(f"{address} is not the address of a Ray cluster. {JOINING}")
    return address


@contextmanager
def _environment(**values: str) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def _init(address: str, stack: ExitStack, **options: Any) -> None:
    import ray

    stack.callback(ray.shutdown)  # This also cleans up after a start that failed half way.
    handler = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **options)
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)  # Ray's would turn Prefect's Cancel into a crash.


@cache
def _scratch_home() -> str:
    """Make a temporary home folder for a local Ray, once in a process.

    Even with usage statistics off, a head node asks the clouds' metadata addresses where it runs, unless its
    home folder has `ray_bootstrap_config.yaml`. Ray also keeps its token there, which it reads once in a
    process.
    """
    home = tempfile.mkdtemp(prefix="grpo-flow-ray-")
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    token = Path(home, ".ray/auth_token")  # Made here, or Ray would announce that it made one.
    token.parent.mkdir(0o700)
    token.touch(0o600)
    token.write_text(secrets.token_hex(32))
    atexit.register(shutil.rmtree, home, ignore_errors=True)
    return home


def _start_local(runtime: Runtime, stack: ExitStack) -> None:
    from ray._private import ray_constants

    cores, each = os.cpu_count() or 1, runtime.ray.cpus_per_worker
    if each > cores:
        raise UserError(f"ray.cpus_per_worker is {each}, and this machine has {cores} cores. Lower it.")
    # Ray's switch for staying on loopback. This process has read the variable already.
    stack.callback(setattr, ray_constants, "ENABLE_RAY_CLUSTER", ray_constants.ENABLE_RAY_CLUSTER)
    ray_constants.ENABLE_RAY_CLUSTER = False
    # Actors are given the real home folder back.
    home = {"HOME": _scratch_home(), "PYTHONUSERBASE": site.getuserbase()}
    try:
        with _environment(**home, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0"):
            _init("local", stack, include_dashboard=False, num_cpus=max(cores, slots(runtime) * each))
    except Exception as error:  # Ray also raises plain `Exception`.
        raise GrpoFlowError(
            f"Ray did not start: {first_line(error)}\n"
            "Check that RAY_TMPDIR, or else the temporary folder, has a short path and room."
        ) from error


def _join(address: str, stack: ExitStack) -> None:
    from ray.exceptions import RayError

    host, _, port = address.rpartition(":")
    try:
        if address != "auto":  # Ray would keep trying for minutes.
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        _init(address, stack)
    except (OSError, RuntimeError, RayError) as error:
        raise UserError(
            f"Cannot join the Ray cluster at {address}: {first_line(error)}\n{JOINING}"
        ) from error


def _on_device(runtime: Runtime) -> Runtime:
    """Return the runtime with the device `auto` resolved to `cuda` or `cpu`.

    This is decided once, so that losing the nodes with GPUs does not move a run to the CPU.
    """
    import ray
    import torch

    if runtime.learner.device != "auto":
        return runtime
    has_gpus = ray.cluster_resources().get("GPU", 0) > 0 and (
        address_of(runtime) or torch.cuda.is_available()
    )
    learner = runtime.learner.model_copy(update={"device": "cuda" if has_gpus else "cpu"})
    return runtime.model_copy(update={"learner": learner})


@contextmanager
def connected(runtime: Runtime) -> Iterator[Runtime]:
    """Connect to Ray inside the context, and yield the runtime with its device resolved.

    If the process already has a connection, that one is used and left open.
    """
    require_ray()
    import ray

    with ExitStack() as stack:
        if not ray.is_initialized():
            if address := address_of(runtime):
                _join(address, stack)
            else:
                _start_local(runtime, stack)
        yield _on_device(runtime)
