"""The mma.sync kernel's legal tilings, cost and launch. It has a block for each tile."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from opforge.dsl import ir
from opforge.dsl.knobs import KNOBS
from opforge.lowering.gemm.layout import Arguments, Grid
from opforge.lowering.gemm.mma_sync import cost
from opforge.lowering.gemm.passes import TilePass
from opforge.lowering.gemm.sizes import Sizes
from opforge.lowering.gemm.warpgroups import WarpgroupLayout, WarpgroupTiling
from opforge.lowering.program import Builder
from opforge.lowering.records import Field
from opforge.lowering.spelling import Spelling
from opforge.lowering.targets import Target

_MOST_REGISTERS = 128


@dataclass(frozen=True)
class MmaSyncLayout(WarpgroupLayout):
    instruction = "mma.sync"
    template = "gemm/mma_sync/kernel.j2"

    @classmethod
    def runs_on(cls, target: Target) -> bool:
        return True

    @classmethod
    def candidates(
        cls, work: TilePass, schedule: ir.Schedule, target: Target, aligned: bool
    ) -> Iterator["MmaSyncLayout"]:
        """Each tile with the most stages that fit. One whose stages are large also has four."""
        allowed = KNOBS["gemm"] | dict(schedule.knobs)
        for tile_m, tile_n in itertools.product(allowed["tile_m"], allowed["tile_n"]):
            tiling = WarpgroupTiling(tile_m, tile_n, 2)
            if not (tiling.buildable and tiling.within(allowed) and tiling.suits(work)):
                continue
            depths = (
                cls(work, replace(tiling, stages=stages), aligned, target.smem_limit)
                for stages in sorted(allowed["stages"], reverse=True)
            )
            legal = (layout for layout in depths if layout.meets(schedule, target.smem_limit))
            if (deepest := next(legal, None)) and deepest.registers <= _MOST_REGISTERS:
                yield deepest
                if deepest.fragments.transposed:
                    yield from (layout for layout in legal if layout.tiling.stages == 4)

    @property
    def spare_registers(self) -> int:
        return _MOST_REGISTERS - self.registers

    def cycles(self, sizes: Sizes, target: Target) -> float:
        return cost.cycles(self, sizes, target.processors)

    @property
    def smem(self) -> int:
        edges = self.tiling.warpgroups * self.column_bytes + self.totals_bytes
        return self.tiling.stages * self.stage_bytes + edges

    @property
    def threads(self) -> int:
        return 128 * self.tiling.warpgroups

    def fields(self, spelling: Spelling, common: list[Field]) -> list[Field]:
        names = [operand.name for operand in self.operands(spelling)]
        pitches = [Field("int", f"{name}pitch") for name in names]
        return [*(Field("const of_u8*", name) for name in names), *pitches, *common]

    def grid(
        self, build: Builder, spelling: Spelling, target: Target, tiles: str, common: Arguments
    ) -> Grid:
        pitches = (f"{operand.name}pitch" for operand in self.operands(spelling))
        return Grid(tiles, {name: common.get(name, "pitch") for name in pitches})
