"""Where a run's models are loaded. Torch and Ray start on first use, so a finished run returns at once."""

from contextlib import ExitStack
from functools import cached_property
from typing import TYPE_CHECKING, Any

from ...storage import RunFolder
from ..config import Runtime
from ..engines.cpu.allocator import MemoryTrimmer
from ..engines.options import HostOptions
from ..scaling.cluster import connected
from .gpu_turns import turn_on_gpus

if TYPE_CHECKING:
    from ..engines.host import Host
    from .model_specs import ModelSpecs


class Hosting:
    """Starts the host of the models when one is first needed: this process, or Ray's workers."""

    def __init__(self, folder: RunFolder, runtime: Runtime) -> None:
        self._folder = folder
        self.runtime = runtime
        self.memory = MemoryTrimmer()
        self._host: Host[Any] | None = None
        self._at_close = ExitStack()
        self._has_turn = False

    @cached_property
    def _on_ray(self) -> Runtime:
        """The runtime after connecting to Ray. The connection stays open when workers are lost."""
        return self._at_close.enter_context(connected(self.runtime))

    @property
    def host(self) -> "Host[Any]":
        """The host, which is started if it is not running."""
        if not self._has_turn:
            self._at_close.enter_context(turn_on_gpus(self.runtime))
            self._has_turn = True
        if self._host is None and self.runtime.uses_ray:
            runtime = self._on_ray  # This comes first, because its error says how to install Ray.
            from ..scaling.ray_host import RayHost

            self._host = RayHost(runtime, self._folder.path)
        elif self._host is None:
            from ..engines.host import LocalHost

            self._host = LocalHost(self.runtime.to(HostOptions))
        return self._host

    @cached_property
    def specs(self) -> "ModelSpecs":
        """The descriptions from which the host builds the run's models."""
        from .model_specs import ModelSpecs

        return ModelSpecs(self._folder)

    @property
    def precision(self) -> str:
        """The precision of the models' matrix products."""
        return self.host.describe()["precision"]

    def describe(self) -> dict[str, Any]:
        """Describe what a stage has just run on. This starts no workers for a stage that needed none."""
        if self._host is None and self.runtime.uses_ray:
            from ..engines.devices.compute import HOST

            return HOST.describe() | {"ranks": None}
        return self.host.describe()

    def stop_host(self) -> None:
        """Stop the sampler and any workers. The next request starts new ones."""
        host, self._host = self._host, None
        if host is not None:
            host.close()

    def close(self) -> None:
        """Stop the host, leave Ray, and let the next run have the GPUs."""
        self.stop_host()
        self._at_close.close()
        self._has_turn = False
