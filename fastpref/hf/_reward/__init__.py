"""The reward model and its checkpoints."""
