"""Runs the command as `python -m grpo_flow.flows.cli`."""

import sys

from .app import main

sys.exit(main())
