"""Compilers, the kernel cache and launching: the only package that touches a GPU."""
