"""The rows that belong to no group, which kernels zero, and their record of a bad size."""

from opforge.dsl import ir
from opforge.dsl.dtypes import DType
from opforge.lowering.integers import times
from opforge.lowering.printer import c_type
from opforge.lowering.program import Builder, Program, elements, one_launch, stride_names
from opforge.lowering.records import Field, Record
from opforge.lowering.source import Kernel, render
from opforge.lowering.targets import Target

SIZE_FAULT = Record(
    "SizeFault",
    (
        Field("of_i64", "size"),
        Field("int", "group"),
        Field("int", "room", "The most rows that it could have had."),
        Field("of_i64", "ready"),
    ),
)
FAULT_FIELD = Field("SizeFault*", "fault", "In host memory, or null.")
_THREADS = 256
_BLOCK_BYTES = 2**16  # Of a matrix, for each block.
_MOST_BLOCKS = 1024  # Along each axis of the grid.


def columns(output: ir.Tensor) -> str | int:
    """How many values it has for each row, in C++."""
    *_, last = output.indices
    return 1 if last == ir.M else f"of_ceil_div(p.n, {last.block})" if last.block > 1 else "p.n"


def clear_output(
    build: Builder, output: ir.Tensor, address: str, target: Target, when: str
) -> None:
    size = output.dtype.size
    if not (strides := stride_names(output, address)):
        return build.fill(address, times(size, elements(output.axes)), when)
    fields = [Field("of_u8*", "matrix"), Field("of_i64", "pitch"), Field("of_i64", "width")]
    kernel = Kernel("clear_view", Record("Arguments", (*fields, Field("int", "m"))), _THREADS)
    source = render(
        "gemm/clear_view.j2", kernel.name, target, {"view": kernel}, size_fault=SIZE_FAULT
    )
    given = {
        "matrix": address,
        "pitch": times(size, strides[0]),
        "width": times(size, elements(output.axes[1:])),
    }
    return build.launch(source, "view", [f"min(m, {_MOST_BLOCKS})"], given, f"m and {when or 1}")


def clear_batch(sizes: DType, target: Target) -> Program:
    """For a batch whose matrices each have spare rows of their own."""
    fields = (
        Field("of_u8*", "matrices"),
        Field(f"const {c_type(sizes)}*", "sizes"),
        FAULT_FIELD,
        Field("of_i64", "pitch", "The bytes of a row."),
        Field("int", "m"),
        Field("int", "g"),
    )
    kernel = Kernel("clear_batch", Record("Arguments", fields), _THREADS)
    source = render(
        "gemm/clear_batch.j2", kernel.name, target, {"batch": kernel}, size_fault=SIZE_FAULT
    )
    grid = (f"min(1 + m * pitch // {_BLOCK_BYTES}, {_MOST_BLOCKS})", f"min(g, {_MOST_BLOCKS})")
    return one_launch(source, "batch", grid, "g")
