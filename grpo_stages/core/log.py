"""The logger for all that grpo-flow tells its user."""

import logging

log = logging.getLogger("grpo_flow")
