"""Iterative GRPO as a plan of stages. Nothing in this package depends on Prefect."""

import os

# Hugging Face, vLLM and Ray read these on import. A value that the user has set is kept.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")  # Under uv, Ray would upload the working folder.
