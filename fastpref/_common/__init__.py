"""Checks and result types that every layer uses."""
