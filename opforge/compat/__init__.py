"""Other libraries' interfaces, on opforge's kernels."""
