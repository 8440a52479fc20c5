"""RLPR's rewards from text: the scorer, answer spans and tags."""
