"""Run folders: addresses, manifests, atomic commits and table schemas. Imports no torch."""

from grpo_flow.storage.errors import GrpoFlowError, UserError
from grpo_flow.storage.frames import open_run
from grpo_flow.storage.status import Status, read_status

__all__ = ["GrpoFlowError", "Status", "UserError", "open_run", "read_status"]
