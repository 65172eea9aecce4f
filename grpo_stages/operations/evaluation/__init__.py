"""Scoring a model on a file of prompts, and comparing two models."""
