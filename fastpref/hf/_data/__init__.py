"""Data sets: reading their rows, and tokenizing preference pairs."""
