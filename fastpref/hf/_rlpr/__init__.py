"""RLPR's rewards from text: the scorer, the spans that it scores, and the weights of its baselines."""
