"""Batches with no padding and no repeated prefix, and attention over them."""
