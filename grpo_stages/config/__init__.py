"""Every setting, with its meaning and default, and how a config is loaded."""
