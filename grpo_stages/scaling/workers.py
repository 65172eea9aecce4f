"""A run's actors: reserving their resources, starting them, and waiting for them without ever hanging."""

import math
import os
import re
import tempfile
import time
import uuid
from collections.abc import Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from contextlib import suppress
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from ...storage import UserError, first_line
from ..config import Runtime
from ..core.cancelling import Cancelled, raise_if_cancelled
from ..core.errors import WorkerLostError
from ..core.log import log
from . import heartbeat
from .actor import Actor, Call, Place
from .cluster import address_of
from .layout import layout_of

# The errors that other workers raise when a rank or a vLLM process is lost, often before Ray has noticed.
_PEER_GONE = re.compile(
    "Connection (closed|reset|refused)|Broken pipe|ncclRemoteError|process exited"
    "|^Executor failed|^cancelled$"
)
QUIET_WAIT_SECONDS = 5
MIN_START_SECONDS = 120
LOOK_SECONDS = 2  # The time between two checks of the heartbeats.
GRACE_SECONDS = 15  # How long a call may go on after an interrupt, so that a checkpoint can still be saved.


def _wait(answers: Sequence[Any], seconds: float | None) -> list[Future[Any]]:
    """Wait until all answers have come, one has failed or the time is up, and return their futures.

    The wait happens in Python, because Ray's own wait would swallow Prefect's Cancel.
    """
    futures = [answer.future() for answer in answers]
    wait(futures, seconds, FIRST_EXCEPTION)
    return futures


def _explained(error: BaseException) -> BaseException:
    if missing := re.search("ModuleNotFoundError: (.*)", str(error)):
        return UserError(f"On one of Ray's nodes: {missing[1]}. Install the same packages on every node.")
    cause: BaseException = error
    while isinstance(cause, RayTaskError):
        cause = cause.cause
    if isinstance(cause, RayError) or (isinstance(cause, RuntimeError) and _PEER_GONE.search(str(cause))):
        message = re.sub(r"^\[.*?\] ", "", first_line(cause))  # gloo begins with a line of its source.
        detail = message.partition(". ")[0].rstrip(".:")
        return WorkerLostError(f"A worker or its node was lost ({detail}).")
    return cause


class Workers:
    """A run's rank and sampler actors, with the placement group that reserves their resources."""

    def __init__(self, runtime: Runtime, run: Path) -> None:
        self._run = run
        self._layout = layout_of(runtime)
        self._is_local = address_of(runtime) is None
        self.runtime = runtime
        self.has_gpus = runtime.learner.device == "cuda"
        self.ranks: list[Any] = []
        self.samplers: list[Any] = []
        self._group: Any = None
        self._heartbeats: dict[str, str] = {}  # A worker's name -> its key.
        self._scratch: tempfile.TemporaryDirectory[str] | None = None

    def _resources(self, slots: int) -> dict[str, float]:
        return {"CPU": slots * self.runtime.ray.cpus_per_worker, "GPU": slots * self.has_gpus}

    def _reserve(self) -> None:
        needed, present = self._resources(sum(self._layout.bundles)), ray.cluster_resources()
        shortage = (
            f"The run needs {needed['GPU']:g} GPUs and {needed['CPU']:g} CPUs, and Ray has "
            f"{present.get('GPU', 0):g} and {present.get('CPU', 0):g} in all."
        )
        cure = "Lower learner.processes, sampling.replicas or ray.cpus_per_worker"
        if self._is_local and needed["GPU"] > present.get("GPU", 0):
            fewer = "Lower learner.processes or sampling.replicas, or set" if present.get("GPU") else "Set"
            raise UserError(f"{shortage} {fewer} learner.device=cpu.")
        self._group = ray.util.placement_group([self._resources(slots) for slots in self._layout.bundles])
        limit, ready = self.runtime.ray.wait_seconds, self._group.ready()
        if not _wait([ready], min(limit, QUIET_WAIT_SECONDS))[0].done():
            log.warning("%s Waiting up to %g s for them to be free.", shortage, limit)
            if not _wait([ready], max(0, limit - QUIET_WAIT_SECONDS))[0].done():
                raise UserError(
                    f"{shortage} They were not free within ray.wait_seconds. {cure}, or add a node."
                )
        self.gather([ready])

    def _spawn(self, name: str, bundle: int, slots: int) -> Any:
        self._heartbeats[name] = uuid.uuid4().hex
        resources = self._resources(slots)
        environment = {"OMP_NUM_THREADS": str(self.runtime.ray.cpus_per_worker)}
        if self._is_local and "HOME" in os.environ:
            environment["HOME"] = os.environ["HOME"]
        options = {
            "num_cpus": resources["CPU"],
            "num_gpus": resources["GPU"],
            "scheduling_strategy": PlacementGroupSchedulingStrategy(self._group, bundle),
        }
        return ray.remote(**options)(Actor).remote(environment, self._heartbeats[name])

    def _places(self, actors: Sequence[Any]) -> list[Place]:
        # An actor whose node was lost before it started does not fail: it waits for another node.
        limit = max(self.runtime.ray.wait_seconds, MIN_START_SECONDS)
        places: list[Place] = self.gather([actor.place.remote(self._run) for actor in actors], limit)
        for place in places:
            if not place.sees_run:
                raise UserError(
                    f"The node {place.host} does not have {self._run}. "
                    "Keep the run on a file system that every node has at the same path."
                )
        return places

    def _start(self, actor: Any, factory: str, environment: dict[str, str], *arguments: Any) -> Any:
        # The arguments are pickled here: unpickling imports torch, which must wait for the environment.
        return actor.start.remote(factory, environment, ray.cloudpickle.dumps(arguments))

    def _rendezvous(self, hosts: list[str]) -> Path | tuple[str, int]:
        if set(hosts) <= {"127.0.0.1", "::1"}:  # With a port, torch would look up each peer in DNS.
            self._scratch = tempfile.TemporaryDirectory(prefix="grpo-flow-ranks-")
            return Path(self._scratch.name, "store")
        return self.gather([self.ranks[0].call.remote(Call("listen", hosts[:1]))])[0]

    def start_ranks(self) -> None:
        """Reserve the whole run's resources, start the ranks, and join them in one process group."""
        self._reserve()
        self.ranks = [
            self._spawn(f"rank {rank}", bundle, 1) for rank, bundle in enumerate(self._layout.ranks)
        ]
        self._rank_places = self._places(self.ranks)
        self.gather(
            [self._start(actor, "rank:Rank", {}, rank, self.runtime) for rank, actor in enumerate(self.ranks)]
        )
        hosts = [place.host for place in self._rank_places]
        self.rendezvous = self._rendezvous(hosts)
        self.gather(self.ask_ranks("join", self.rendezvous))
        device = self.runtime.learner.device
        log.info("Started %d %s rank(s) on Ray, on %d host(s).", len(self.ranks), device, len(set(hosts)))

    def _borrowed_gpus(self, bundle: int) -> dict[str, str]:
        """Return the environment that shows a sampler the GPUs of the ranks in its bundle.

        A sampler that shares devices asks Ray for no GPU, so Ray does not assign it any.
        """
        places = zip(self._layout.ranks, self._rank_places, strict=True)
        gpus = [gpu for own, place in places if own == bundle for gpu in place.gpus]
        return {"CUDA_VISIBLE_DEVICES": ",".join(gpus)} if gpus else {}

    def start_samplers(self, spec: object) -> None:
        """Start the sampler replicas from a `SamplerSpec`, and wait for them. The ranks must be running."""
        bundles = self._layout.samplers
        slots = 0 if self.runtime.shares_devices else self.runtime.vllm.tensor_parallel_size
        self.samplers = [self._spawn(f"sampler {n}", bundle, slots) for n, bundle in enumerate(bundles)]
        self._places(self.samplers)
        actors = zip(self.samplers, map(self._borrowed_gpus, bundles), strict=True)
        self.gather(
            [self._start(each, "replica:make_replica", gpus, spec, self.runtime) for each, gpus in actors]
        )

    def ask_ranks(self, name: str, *arguments: Any, **options: Any) -> list[Any]:
        """Start the same call on every rank. Only rank 0 answers, because the others would say the same."""
        stored = ray.put(Call(name, arguments, **options))
        return [actor.call.remote(stored, rank == 0) for rank, actor in enumerate(self.ranks)]

    def ask_samplers(self, name: str, *columns: Sequence[Any]) -> list[Any]:
        """Start a call on every sampler. Each column has one argument for each of them."""
        calls = zip(self.samplers, *columns, strict=True)
        return [actor.call.remote(Call(name, arguments)) for actor, *arguments in calls]

    def _watch(self, futures: list[Future[Any]], seconds: float | None) -> None:
        """Wait until all have come, one has failed or the time is up, unless a worker hangs."""
        monitor, limit = heartbeat.Monitor(self._heartbeats), self.runtime.ray.stall_seconds
        deadline = time.monotonic() + (seconds or math.inf)
        while time.monotonic() < deadline:
            done, waiting = wait(futures, LOOK_SECONDS, FIRST_EXCEPTION)
            if not waiting or any(future.exception() for future in done):
                return
            raise_if_cancelled()
            if silent := monitor.silent(limit):
                self.close()
                raise WorkerLostError(
                    f"A worker hangs: {' and '.join(silent)} made no progress "
                    f"for {limit:g} s (ray.stall_seconds)."
                )

    def gather(self, answers: Sequence[Any], seconds: float | None = None) -> list[Any]:
        """Wait for the answers, for at most `seconds` if that is given, and return their values in order.

        The first failure stops all workers, because the others may be waiting for the failed one in a
        collective.
        """
        futures = _wait(answers, 0)
        try:
            self._watch(futures, seconds)
        except BaseException as reason:
            if not isinstance(reason, Exception | Cancelled) and wait(futures, GRACE_SECONDS).not_done:
                self.close()
            raise
        errors = [error for future in futures if future.done() and (error := future.exception())]
        if not errors and all(future.done() for future in futures):
            return [future.result() for future in futures]
        self.close()
        if errors:
            raise _explained(errors[0]) from errors[0]
        raise WorkerLostError(f"A worker found no node to start on within {seconds:g} s.")

    def close(self) -> None:
        """Kill all actors, and remove their placement group, heartbeats and temporary files."""
        with suppress(RayError):
            for actor in [*self.ranks, *self.samplers]:
                ray.kill(actor)
            if self._group is not None:
                ray.util.remove_placement_group(self._group)
            while self._heartbeats:
                heartbeat.forget(self._heartbeats.popitem()[1])
        self._group = None
        if self._scratch is not None:
            self._scratch.cleanup()
