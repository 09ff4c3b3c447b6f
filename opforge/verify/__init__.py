"""Runs an op and holds its results against the NumPy reference."""
