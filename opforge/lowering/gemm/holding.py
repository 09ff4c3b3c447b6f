"""What the one epilogue needs to know of any kernel: which lane holds which value."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property

from opforge.dsl import ir
from opforge.lowering.gemm.passes import TilePass
from opforge.lowering.gemm.tiling import Tiling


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


_CUDA = Holding(
    lane_rows=2,
    row="i / 2 % 2",
    slab_row="2 * s + i / 2 % 2",
    strides=(1, 2),
    leads_block="i % SPAN < 4 && i % 2 == 0 && lane() % 4 == 0",
    chunk=8,
    sharers=128,
)
_TRANSPOSED = replace(
    _CUDA,
    row="i / 4 * 2 + i % 2",
    strides=(4, 8, 16),
    leads_block="i % 4 < 2 && threadIdx.x < 4",
    joiner="join_warps",
    transposed=True,
)


def cuda_holding(tiling: Tiling, work: TilePass) -> Holding:
    holding, block = _CUDA, work.fused_block
    if tiling.swapped and block:
        holding = replace(_TRANSPOSED, block_waves=tiling.waves)
    if not tiling.spans(work):
        return holding
    return replace(
        holding,
        leads_block=f"{holding.leads_block} && corner.n % {block} == 0",
        block_waves=holding.block_waves * tiling.cluster_n,
        joiner="join_posted" if tiling.swapped else "join_tiles",
    )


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
    def posts(self) -> bool:
        """Whether a cluster's warps send each other their totals, with no barrier of them all."""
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
