"""Zeroes the rows that a batch of padded groups leaves over."""

from functools import cache

from opforge.dsl.dtypes import DType
from opforge.lowering.gemm.spare_rows import batch_source
from opforge.lowering.source import Kernel
from opforge.runtime.device import Device, Launcher
from opforge.runtime.group_sizes import size_faults
from opforge.runtime.views import View

_BLOCK_BYTES = 2**16  # Of a matrix, for each block.
_MOST_BLOCKS = 1024  # Along each axis of the grid.


def clear_batch(device: Device, matrices: View, sizes: int, sizes_dtype: DType) -> None:
    """`sizes` is the address of how many rows each matrix keeps. The kernel reports bad ones."""
    (g, m, n), (launch, kernel) = matrices.shape, _loaded(device, sizes_dtype)
    pitch = n * matrices.dtype.itemsize
    values = {"matrices": matrices.pointer, "sizes": sizes, "pitch": pitch, "m": m, "g": g}
    if g:
        grid = (min(1 + m * pitch // _BLOCK_BYTES, _MOST_BLOCKS), min(g, _MOST_BLOCKS))
        launch(grid, kernel.arguments.pack(values | {"fault": size_faults(device).pointer}))


@cache
def _loaded(device: Device, sizes_dtype: DType) -> tuple[Launcher, Kernel]:
    source = batch_source(sizes_dtype, device.target)
    return device.load(source)[0]["batch"], source.kernels[0][1]
