"""The language: text to checked IR, and the NumPy meaning of that IR."""
