"""opforge in PyTorch: modules and functions over registered custom ops.

The names exported here are public; every submodule is private.
"""

__all__: list[str] = []
