"""The errors that the executor and the audit recover from. `storage.errors` has their base class."""

from ...storage.address import Address
from ...storage.errors import GrpoFlowError


class WorkerLostError(GrpoFlowError):
    """A Ray actor or its node has died. New workers can continue from what is stored."""


class UnusableArtifactError(GrpoFlowError):
    """The run cannot build on the committed artifact at `address`.

    The executor supersedes it: it moves that artifact, and all that were made from it, out of the way.
    """

    def __init__(self, address: Address, message: str) -> None:
        super().__init__(message)
        self.address = address


class NotReproducibleError(UnusableArtifactError):
    """Re-applying an update gave a result that differs by more than rounding. The run can redo that work."""


class UntrustedCodeError(GrpoFlowError):
    """The work needs the user's own code, which is not trusted or has changed since the run used it.

    Only commands that read a run, such as an audit or an export, raise this.
    """


class WaitingForLabels(Exception):
    """A stage cannot be committed until people have answered its questions. The run stops as `waiting`."""
