"""The samplers: one that uses the learner's own model, and vLLM."""
