"""The code that loads, trains and samples from models.

Engines take plain values, and know nothing of configs, artifacts or stages.
"""
