"""The models at work: learner, samplers and reward model."""
