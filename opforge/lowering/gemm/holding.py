"""What the one epilogue needs to know of any kernel: which lane holds which value."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property

from opforge.dsl import ir
from opforge.lowering.gemm.passes import TilePass


@dataclass(frozen=True)
class Holding:
    """Four lanes share each row of a slab. The texts are C++, for element `i` of slab `s`."""

    lane_rows: int  # That a lane has in one slab.
    row: str  # Which of those.
    slab_row: str  # The same, counted over all slabs.
    strides: tuple[int, ...]  # Between the lanes of a row.
    leads_block: str  # True once for each row of a fused block.
    chunk: int  # Elements that are stored together.
    sharers: int  # Threads that share the inputs along their columns.
    block_waves: int = 1  # That each hold a part of a fused block.
    joiner: str = ""  # The function that joins all their totals at once, if there is one.
    transposed: bool = False  # A fused block runs down the rows, and `row` tells a lane's columns.


def block_along(tensor: ir.Tensor, axis: str) -> int | None:
    return next((index.block for index in tensor.indices if index.name == axis), None)


class Edges(ABC):
    """The epilogue's inputs that lie along one edge of a tile."""

    work: TilePass

    @property
    def edition(self) -> int:
        """Bundles find a module by its code, so the code of a released edition never changes."""
        return 1

    @property
    def predicated(self) -> bool:
        """Whether a store to memory is predicated, rather than branched around."""
        return False

    @property
    def copied_inputs(self) -> tuple[ir.Tensor, ...]:
        """Those of the output's shape that are copied to shared memory during the products."""
        return ()

    @property
    @abstractmethod
    def column_axis(self) -> str: ...

    @cached_property
    def column_inputs(self) -> tuple[ir.Tensor, ...]:
        """Those that vary only along the columns, which go through shared memory."""
        return tuple(
            t for t in self.work.reads if [i.name for i in t.indices] == [self.column_axis]
        )

    @cached_property
    def row_inputs(self) -> tuple[ir.Tensor, ...]:
        """Those that do not vary along the columns, which stay in registers."""
        return tuple(t for t in self.work.reads if not block_along(t, self.column_axis))
