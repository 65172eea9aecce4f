"""The `grpo-flow` command."""

from .app import main

__all__ = ["main"]
