"""The answer checker, which compares a final answer with the reference answer."""
