"""A table group on its device: its memory, and the launches that make up each call."""
