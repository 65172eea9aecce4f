"""Rewards: the answer checker, built-in rules and users' functions."""
