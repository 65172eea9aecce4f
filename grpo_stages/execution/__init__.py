"""The executor, which skips or runs and commits each stage, and the models that it keeps loaded."""
