"""RLPR's rewards from text."""
