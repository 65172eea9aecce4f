"""The words that the answer checker knows, with one table for each language. The rules are elsewhere."""
