"""Run folders: addresses, manifests, atomic commits and table schemas. Imports no torch."""

from .errors import GrpoFlowError, UserError
from .frames import open_run
from .status import Status, read_status

__all__ = ["GrpoFlowError", "Status", "UserError", "open_run", "read_status"]
