"""Models with their optimizers: the learner, the reward model and their checkpoints."""
