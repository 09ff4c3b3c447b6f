"""The MFMA kernel: its knobs, its legal layouts, its registers and LDS, and its launch."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, fields
from functools import cached_property

from opforge.dsl import ir
from opforge.dsl.knobs import KNOBS
from opforge.lowering.gemm.layout import (
    Arguments,
    FragmentLayout,
    Grid,
    Layout,
    Tiling,
    block_along,
)
from opforge.lowering.gemm.mfma import cost
from opforge.lowering.gemm.mfma.cost import SIMDS
from opforge.lowering.gemm.passes import TILE_K, M, N, TilePass, is_real_matrix
from opforge.lowering.gemm.sizes import Sizes
from opforge.lowering.program import Builder
from opforge.lowering.records import Field
from opforge.lowering.spelling import Spelling
from opforge.lowering.targets import Target

_SIMD_REGISTERS = 512  # For each lane.
_XCD_BAND = 6  # Makes the tiles that one XCD runs together cover about a square.
_GROUPED_SHARE = 8  # Few, since the last workgroups of a grouped GEMM may find no tile.
_MOST_WAVES = 8
_MOST_REGISTERS = (448, 384)  # Without and with `direct`. ROCm's compilers spill above these.
_SPARE_REGISTERS = 30  # For addresses and the like.
_USUAL = {"tile_n": (16, 32, 64, 128, 160, 192, 224, 256), "stages": (2, 3, 4, 5, 8)}


@dataclass(frozen=True)
class MfmaTiling(Tiling):
    split_k: int  # Wave groups of one workgroup, which take turns along k.
    waves: int  # In a wave group, which covers a tile.
    # With 1, loads go straight to LDS, which holds every stage. With 0, it holds one, and the
    # others are on their way to registers.
    direct: int


@dataclass(frozen=True)
class MfmaLayout(Layout):
    """A wave group lies `waves_n` abreast. Each wave holds `slabs` times 16 rows of `columns`."""

    tiling: MfmaTiling
    waves_n: int

    instruction = "MFMA"
    gigahertz = 2.1  # An MI300X's peak.
    template = "gemm/mfma/kernel.j2"
    most_k = 2**23  # A tile's 256 rows are addressed in 31 bits.
    vector_inputs = static_smem = True

    @classmethod
    def runs_on(cls, target: Target) -> bool:
        return bool(target.mfma_k)

    @classmethod
    def candidates(
        cls, work: TilePass, schedule: ir.Schedule, target: Target, aligned: bool
    ) -> Iterator["MfmaLayout"]:
        for usual in (True, False):
            layouts = (
                cls(work, tiling, aligned, target.smem_limit, waves_n)
                for tiling in _tilings(schedule, usual, target)
                if (waves_n := _abreast(work, tiling))
            )
            if legal := [x for x in layouts if x.resident and x.meets(schedule, x.room)]:
                return iter(legal)
        return iter(())

    def cycles(self, sizes: Sizes, target: Target) -> float:
        return cost.cycles(self, sizes, target)

    @property
    def precise(self) -> bool:
        return True

    @property
    def weights_first(self) -> bool:
        return True

    @property
    def promoted(self) -> bool:
        """Matrix cores add in f32, so only block scales need a sum for each block of k."""
        return any(product.block_scale for product in self.work.products)

    @property
    def main_loop(self) -> str:
        return f"gemm/mfma/main_loop_{'direct' if self.tiling.direct else 'registers'}.j2"

    @property
    def threads(self) -> int:
        return 64 * self.tiling.waves * self.tiling.split_k

    @property
    def slabs(self) -> int:
        return self.tiling.tile_m * self.waves_n // self.tiling.waves // 16

    @property
    def late_slabs(self) -> int:
        """Those that are multiplied while the next block of k is written to LDS, or read."""
        if self.tiling.direct:
            return 2 if self.slabs >= 4 else 1
        return min(-(-self.slabs // 2), 2 if self.tiling.waves == 8 else 3)

    @property
    def columns(self) -> int:
        return self.tiling.tile_n // self.waves_n

    @cached_property
    def staged_outputs(self) -> tuple[ir.Tensor, ...]:
        """Those that are stored a run at a time."""
        return tuple(t for t in self.work.writes if self.aligned and is_real_matrix(t))

    @cached_property
    def run(self) -> int:
        """How many neighbours along n a lane holds: if it can, 16 bytes of every output."""
        most = 16 // min((tensor.dtype.size for tensor in self.staged_outputs), default=4)
        return math.gcd(most, self.columns // 4, (self.work.fused_block or 0) // 4)

    @property
    def fragments(self) -> FragmentLayout:
        block = self.work.fused_block or 0
        block_waves = max(1, block // self.columns)
        first_wave = f" && corner.n % {block} == 0" * (block_waves > 1)
        return FragmentLayout(
            lane_rows=1,
            row="0",
            slab_row="s",
            strides=(16, 32),
            leads_block="i % SPAN == 0 && lane() < 16" + first_wave,
            chunk=self.run,
            sharers=64,
            block_waves=block_waves,
        )

    @property
    def step_k(self) -> int:
        return TILE_K * self.tiling.split_k

    def read(self, tensor: ir.Tensor, spelling: Spelling) -> str:
        if not (self.aligned and tensor.indices == (M, N)):
            return super().read(tensor, spelling)
        # Each element names the same load of its run, and the compiler keeps one.
        load = f"of_load<RUN, OF_CONSTANT>({spelling.address(tensor, clamp=True)})"
        run = f"[&](int n) {{ return {load}; }}(of_min(n - i % RUN, p.n - RUN))"
        return f"of_element({run}, i % RUN)"

    def partner(self, distance: int) -> tuple[int, int] | None:
        run, held = self.run, self.columns % (1 << distance.bit_length()) == 0
        place = distance // (4 * run) * run + distance % run, distance // run % 4 * 16
        return place if held else None

    def scale_counts(self, tensor: ir.Tensor) -> tuple[int, int]:
        wide = math.gcd(block_along(tensor, "n") or 0, self.columns)
        rows = self.slabs if (block_along(tensor, "m") or 0) % (16 * self.slabs) else 1
        return rows, self.columns // (4 if wide % (4 * self.run) else wide)

    def stage_rows(self, rows: int) -> int:
        """A wave copies 8 rows at once. Rounding up spares the copy a branch."""
        return rows + -rows % (8 * self.tiling.waves)

    @property
    def loads(self) -> int:
        """Of 16 bytes, by each lane for each block of k."""
        return self.stage_bytes // (16 * 64 * self.tiling.waves)

    @cached_property
    def registers(self) -> int:
        """Of one lane. An estimate, checked against the compiler's counts."""
        work, held = self.work, self.columns // 4
        sums = len(work.products) * self.slabs * held
        if self.tiling.direct:
            slabs, ahead = min(self.slabs, 2 * self.late_slabs), self.scale_registers
        else:
            slabs = self.late_slabs + 1
            ahead = (self.tiling.stages - 1) * (4 * self.loads + self.scale_registers)
        fragments = 2 * len(work.rights) * held + 8 * len(work.lefts) * slabs
        scaling = 3 * self.scale_registers + 16 * self.promoted
        edges = len(self.row_inputs) * self.slabs + len(self.column_inputs) * -(-held // 16)
        kept = held if work.fused_block else 0
        return sums + fragments + ahead + scaling + edges + kept + _SPARE_REGISTERS

    def _resident(self, smem: int) -> int:
        waves = min(_MOST_WAVES, _SIMD_REGISTERS // (self.registers + -self.registers % 8))
        return min(waves * SIMDS * 64 // self.threads, self.room // smem)

    @property
    def inbox_start(self) -> int:
        """The epilogue takes over the operands' place in LDS, starting with each wave's columns."""
        sizes = sum(tensor.dtype.size for tensor in self.column_inputs)
        return self.tiling.waves * max(16, self.columns * sizes)

    @property
    def totals_start(self) -> int:
        tiling, products = self.tiling, len(self.work.products)
        return (
            self.inbox_start + (tiling.split_k - 1) * tiling.tile_m * tiling.tile_n * 4 * products
        )

    def _smem(self, buffers: int) -> int:
        ending = self.totals_start + self.tiling.waves * 16 * 4
        return max(buffers * self.tiling.split_k * self.stage_bytes, ending)

    @cached_property
    def buffers(self) -> int:
        """Through registers, a second saves a barrier, and is taken unless it costs a workgroup."""
        if self.tiling.direct:
            return self.tiling.stages
        return 2 if self._resident(self._smem(2)) >= max(1, self._resident(self._smem(1))) else 1

    @property
    def smem(self) -> int:
        return self._smem(self.buffers)

    @cached_property
    def resident(self) -> int:
        """The workgroups that a compute unit holds at once; 0 if not even one fits."""
        # Arithmetic reaches only the first 256 registers, and matrix cores the others too.
        most = 256 if self.promoted else _MOST_REGISTERS[self.tiling.direct]
        return self._resident(self.smem) if self.registers <= most else 0

    @property
    def occupancy(self) -> int:
        """The waves on each SIMD that the compiler must leave registers for."""
        return -(-self.resident * self.threads // (64 * SIMDS))

    @property
    def band_rows(self) -> int:
        return _XCD_BAND * self.tiling.tile_m

    def fields(self, spelling: Spelling, common: list[Field]) -> list[Field]:
        return [
            *(Field("const of_u8*", operand.name) for operand in self.operands(spelling)),
            Field("int", "pitch", "The bytes of every operand's rows, a multiple of 16."),
            *(Field("int", f"{x.name}pitch") for x in self.operands(spelling) if x.tensor.strided),
            Field("int", "share", "Tiles in a row that go to one XCD."),
            *common,
        ]

    def grid(
        self, build: Builder, spelling: Spelling, target: Target, tiles: str, common: Arguments
    ) -> Grid:
        share = f"max(1, {tiles} // {target.xcds})"
        grouped = self.work.group_sizes
        return Grid(tiles, {"share": f"min({share}, {_GROUPED_SHARE})" if grouped else share})


def _tilings(schedule: ir.Schedule, usual: bool, target: Target) -> Iterator[MfmaTiling]:
    """With `usual`, a knob left open takes only its likely values."""
    allowed = KNOBS["gemm"] | dict(schedule.knobs)
    free = {knob for knob, values in allowed.items() if usual and values == KNOBS["gemm"][knob]}
    allowed |= {knob: values for knob, values in _USUAL.items() if knob in free}
    allowed["direct"] = tuple(x for x in allowed["direct"] if x <= target.has_direct_loads)
    for values in itertools.product(*(allowed[knob.name] for knob in fields(MfmaTiling))):
        tiling = MfmaTiling(*values)
        fits = tiling.waves * tiling.split_k <= _MOST_WAVES
        if fits and not free & _unlikely(tiling) and tiling.within(allowed):
            yield tiling


def _unlikely(tiling: MfmaTiling) -> set[str]:
    """The knobs whose values do not suit the size of the tile."""
    blocks, waves = tiling.tile_m * tiling.tile_n // 256, tiling.waves * tiling.split_k
    stages: tuple[int, ...] = (3, 5) if blocks <= 16 else (2, 3)
    if tiling.direct:
        stages = (3, 5, 8) if blocks <= 16 else (2, 3, 4)
    odd = {
        "tile_n": not tiling.tile_m <= 4 * tiling.tile_n <= 32 * tiling.tile_m,
        "stages": tiling.stages not in stages,
        "split_k": tiling.split_k > 1 and blocks > 16,
        "waves": waves < min(SIMDS, blocks) or (tiling.waves > SIMDS and blocks < 64),
    }
    return {knob for knob, unlikely in odd.items() if unlikely}


def _abreast(work: TilePass, tiling: MfmaTiling) -> int | None:
    """The count of waves along n that reads the least from LDS.

    A wave's columns are a whole number of fused blocks, or the other way round.
    """
    block, reads = work.fused_block or 16, {}
    for across in (8, 4, 2, 1):
        down, columns = tiling.waves // across, tiling.tile_n // across
        even = down and not (tiling.tile_m % (16 * down) or tiling.tile_n % (16 * across))
        even = even and not any(columns % (1 << d.bit_length()) for d in work.distances)
        if even and not (
            block % 16 or tiling.tile_n % block or (columns % block and block % columns)
        ):
            reads[across] = len(work.lefts) * tiling.tile_m / down + len(work.rights) * columns
    return min(reads, key=reads.__getitem__, default=None)
