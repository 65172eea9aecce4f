"""The logger for grpo-flow's messages to its user."""

import logging

log = logging.getLogger("grpo_flow")
