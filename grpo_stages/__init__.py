"""Iterative GRPO as a plan of stages, with no orchestrator."""

import os

# Hugging Face and vLLM read these on import. The user's own values win.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
