"""The errors that the executor and the audit recover from. `storage.errors` has their base class."""

from ...storage.address import Address
from ...storage.errors import GrpoFlowError


class WorkerLostError(GrpoFlowError):
    """An actor or its node has died. New ones can go on from what is stored."""


class UnusableArtifactError(GrpoFlowError):
    """The run cannot build on a committed artifact, so it and all made from it are to be superseded."""

    def __init__(self, address: Address, message: str) -> None:
        super().__init__(message)
        self.address = address


class NotReproducibleError(UnusableArtifactError):
    """Applying an update again gave another result, beyond rounding. The run can do that work again."""


class UntrustedCodeError(GrpoFlowError):
    """The work needs a run's own code, which a command that only reads the run does not execute."""
