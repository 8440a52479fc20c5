"""Log-probs and losses of a padded batch, in the layout that Transformers and its trainers use."""
