"""Faster matrix products and memory reuse on a CPU."""
