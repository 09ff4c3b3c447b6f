"""FP8 GEMM: passes, tilings and their costs, plans, and source."""
