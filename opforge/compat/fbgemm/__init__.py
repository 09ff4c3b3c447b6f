"""FBGEMM's training tables and FP8 GEMMs under its own names. FBGEMM need not be installed.

The names exported here are public; every submodule is private.
"""

from opforge.compat.fbgemm.gemm import (
    f8f8bf16_blockwise,
    f8f8bf16_groupwise,
    f8f8bf16_groupwise_grouped,
    f8f8bf16_rowwise,
    f8f8bf16_rowwise_batched,
    f8f8bf16_rowwise_grouped,
    f8f8bf16_rowwise_grouped_cat,
    f8f8bf16_rowwise_grouped_dynamic,
    f8f8bf16_rowwise_grouped_stacked,
    f8f8bf16_rowwise_out,
    quantize_fp8_per_row,
)

__all__ = [
    "f8f8bf16_blockwise",
    "f8f8bf16_groupwise",
    "f8f8bf16_groupwise_grouped",
    "f8f8bf16_rowwise",
    "f8f8bf16_rowwise_batched",
    "f8f8bf16_rowwise_grouped",
    "f8f8bf16_rowwise_grouped_cat",
    "f8f8bf16_rowwise_grouped_dynamic",
    "f8f8bf16_rowwise_grouped_stacked",
    "f8f8bf16_rowwise_out",
    "quantize_fp8_per_row",
]
