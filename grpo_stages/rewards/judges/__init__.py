"""Judges whose answers cost something: language models, and what makes two questions the same."""
