"""Seeing what an op becomes: explanations, stages, differences, the page and the doctor."""
