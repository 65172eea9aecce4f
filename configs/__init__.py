"""Bundled configs."""
