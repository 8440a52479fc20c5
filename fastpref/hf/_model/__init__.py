"""A Transformers model's own forward pass, with the fused log-probs in place of its head."""
