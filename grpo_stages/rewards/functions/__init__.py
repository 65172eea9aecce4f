"""Loading and calling the user's own Python functions."""
