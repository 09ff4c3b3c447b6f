"""Zeroes the rows that a batch of padded groups leaves over."""

from functools import cache, partial

from opforge.dsl.dtypes import DType
from opforge.lowering.gemm import spare_rows
from opforge.runtime.bound import Bound, bind
from opforge.runtime.calls import Call
from opforge.runtime.device import Device
from opforge.runtime.faults import faults_of
from opforge.runtime.programs import program_for
from opforge.runtime.views import View


def clear_batch(device: Device, matrices: View, sizes: int, dtype: DType, stream: int) -> None:
    """`sizes` is the address of how many rows each matrix keeps. The kernel reports bad ones."""
    g, m, n = matrices.shape
    given = (matrices.pointer, sizes, n * matrices.dtype.itemsize, m, g)
    device.submit(_bound(device, dtype)(stream, None, *given))


@cache
def _bound(device: Device, dtype: DType) -> Bound:
    lower = partial(spare_rows.clear_batch, dtype, device.target)
    program = program_for(device, Call(None, f"clear_batch {dtype}"), lower)
    arguments = ("matrices", "sizes", "pitch", "m", "g")
    return bind(device, program, arguments, {"fault": faults_of(device, "sizes").pointer})
