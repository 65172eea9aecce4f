"""Micro-batches in which a prefix that rollouts share is computed once."""
