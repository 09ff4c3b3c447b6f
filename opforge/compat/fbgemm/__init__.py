"""FBGEMM's training tables and FP8 GEMMs under its own names. FBGEMM need not be installed.

The names exported here are public; every submodule is private.
"""

__all__: list[str] = []
