"""The values that all layers share: rollouts, prompts, seeds, errors and text."""
