"""Turning the settings of a TRL or a verl job into a config."""
