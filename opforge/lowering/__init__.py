"""Checked IR to plans, and plans to source text."""
