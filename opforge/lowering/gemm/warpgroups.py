"""The fragment layout that wgmma and mma.sync share: four warps hold slabs of 64 rows."""

import math
from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

from opforge.dsl import ir
from opforge.lowering.gemm.held import Held, fitting, inputs, lookups
from opforge.lowering.gemm.layout import FragmentLayout, Layout, Tiling, block_along
from opforge.lowering.gemm.passes import TilePass, is_real_matrix

_UPRIGHT = FragmentLayout(
    lane_rows=2,
    row="i / 2 % 2",
    slab_row="2 * s + i / 2 % 2",
    strides=(1, 2),
    leads_block="i % SPAN < 4 && i % 2 == 0 && lane() % 4 == 0",
    chunk=8,
    sharers=128,
)
_TRANSPOSED = replace(
    _UPRIGHT,
    row="i / 4 * 2 + i % 2",
    strides=(4, 8, 16),
    leads_block="i % 4 < 2 && threadIdx.x < 4",
    join_all="join_warps({totals}, {join})",
    transposed=True,
)


@dataclass(frozen=True)
class WarpgroupTiling(Tiling):
    @property
    def swapped(self) -> bool:
        """Tensor cores take rows by 64 and columns by 8, so a short tile is computed transposed."""
        return self.tile_m < 64

    @property
    def axes(self) -> tuple[str, str]:
        return ("n", "m") if self.swapped else ("m", "n")

    @property
    def rows(self) -> int:
        return self.tile_n if self.swapped else self.tile_m

    @property
    def columns(self) -> int:
        return self.tile_m if self.swapped else self.tile_n

    @property
    def tile_warpgroups(self) -> int:
        """How many share a tile."""
        return 1 if self.rows == 64 else 2

    @property
    def warpgroups(self) -> int:
        """How many of a block's multiply."""
        return self.tile_warpgroups

    @property
    def waves(self) -> int:
        return 4 * self.tile_warpgroups

    @property
    def knobs(self) -> dict[str, int]:
        return super().knobs | {"waves": self.waves}

    @property
    def slabs(self) -> int:
        """How many times 64 rows each warpgroup holds."""
        return self.rows // 64 // self.tile_warpgroups

    @property
    def buildable(self) -> bool:
        return self.rows in (64, 128, 256)

    @property
    def joins_once(self) -> bool:
        """Whether all the warps of a block join their totals together, once for a tile."""
        return self.slabs == 1 and self.warpgroups == self.tile_warpgroups

    def suits(self, work: TilePass) -> bool:
        """Whether it holds the pass's fused blocks whole."""
        if not (block := work.fused_block):
            return True
        return self.tile_n == block and self.joins_once if self.swapped else not self.tile_n % block


@dataclass(frozen=True)
class WarpgroupLayout(Layout):
    tiling: WarpgroupTiling

    @property
    def weights_first(self) -> bool:
        return self.tiling.swapped

    @cached_property
    def fragments(self) -> FragmentLayout:
        if self.tiling.swapped and self.work.fused_block:
            return replace(_TRANSPOSED, block_waves=self.tiling.waves)
        return _UPRIGHT

    def partner(self, distance: int) -> tuple[int, int] | None:
        if self.tiling.swapped:
            return (distance // 8 * 2, distance % 8 * 4) if distance < 16 else None
        held = self.tiling.tile_n % (1 << distance.bit_length()) == 0
        return (distance // 8 * 4 + distance % 2, distance % 8 // 2) if held else None

    def scale_grain(self, tensor: ir.Tensor) -> tuple[int, int]:
        """How many rows and columns of any tile share one value of a block scale."""
        tiling = self.tiling
        along_rows, along_columns = (block_along(tensor, axis) or 0 for axis in tiling.axes)
        return math.gcd(along_rows, tiling.rows), math.gcd(along_columns, tiling.columns)

    def scale_counts(self, tensor: ir.Tensor) -> tuple[int, int]:
        tiling, (high, wide) = self.tiling, self.scale_grain(tensor)
        rows = 1 if high == tiling.rows else 2 * tiling.slabs
        return rows, tiling.columns // (4 if wide % 8 else wide)

    def scale_column(self, tensor: ir.Tensor) -> str:
        each = self.scale_counts(tensor)[1] == self.tiling.columns // 4
        return "i / 4 * 2 + i % 2" if each else super().scale_column(tensor)

    @property
    def registers(self) -> int:
        """Of one thread, for accumulators and scales; addresses and the like come on top."""
        sums = self.tiling.columns // 2 * self.tiling.slabs * len(self.work.products)
        return sums + self.scale_registers

    @property
    @abstractmethod
    def spare_registers(self) -> int:
        """Of one thread, during the products."""

    @cached_property
    def matrix_inputs(self) -> tuple[ir.Tensor, ...]:
        return tuple(filter(is_real_matrix, self.work.reads))

    @property
    def held_inputs(self) -> tuple[Held, ...]:
        return self._fitting(inputs(self.matrix_inputs, self.tiling.tile_n))

    @cached_property
    def held(self) -> tuple[Held, ...]:
        repeating = lookups(self.work.lookups, self.tiling.tile_n)
        return self._fitting((*self.held_inputs, *repeating))

    def _fitting(self, wanted: Iterable[Held]) -> tuple[Held, ...]:
        room = 0 if self.tiling.swapped else self.spare_registers // self.tiling.slabs
        return tuple(fitting(wanted, room))

    @property
    def column_bytes(self) -> int:
        """For one warpgroup."""
        return self.tiling.columns * sum(tensor.dtype.size for tensor in self.column_inputs)

    @property
    def totals_bytes(self) -> int:
        """Where the totals of reductions are joined, with room to align it."""
        return 4 * self.tiling.waves * self.tiling.columns + 16 if self.fragments.transposed else 0

    @property
    def totals_start(self) -> int:
        return (self.smem - self.totals_bytes + 15) // 16 * 16
