"""Run folders: addresses, manifests, atomic commits and table schemas. This package imports no torch.

The names in `__all__` are public. The others here are what the rest of grpo-flow uses most.
"""

from .address import PINNED_MODELS, PINNED_PROMPTS, Address
from .artifact import Artifact, Draft, Row
from .audit import Audit
from .comparison import Comparison, Difference
from .errors import DamagedRunError, GrpoFlowError, PrunedError, UserError, first_line
from .frames import open_run
from .manifest import Manifest, flatten
from .record import Event, RunRecord
from .run_folder import RunFolder
from .status import Status, read_status

__all__ = ["GrpoFlowError", "Status", "UserError", "open_run", "read_status"]
