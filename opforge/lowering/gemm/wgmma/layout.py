"""The wgmma kernel: its legal layouts, and where it keeps things."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from opforge.dsl import ir
from opforge.dsl.dtypes import F32
from opforge.dsl.knobs import KNOBS
from opforge.lowering.gemm.held import Held
from opforge.lowering.gemm.last_wave import LastWave, last_wave
from opforge.lowering.gemm.layout import FragmentLayout, Layout, block_along
from opforge.lowering.gemm.mma_sync.layout import MmaSyncLayout
from opforge.lowering.gemm.passes import TILE_K, TilePass, is_real_matrix
from opforge.lowering.gemm.sizes import Sizes
from opforge.lowering.gemm.warpgroups import WarpgroupLayout, WarpgroupTiling
from opforge.lowering.gemm.wgmma import cost, launch
from opforge.lowering.gemm.wgmma.logistic import quickened
from opforge.lowering.gemm.wgmma.tiling import WIDTHS, WgmmaTiling, tilings
from opforge.lowering.spelling import Spelling
from opforge.lowering.targets import TARGETS, Target

_HOPPER_SMEM = TARGETS["sm_90"].smem_limit
_MOST_REGISTERS = 208
_MOST_COLUMNS = 256  # Of one wgmma.
_EARLY_BYTES = 32768  # What memory can send one block in the gap between two kernels.
_MOST_STAGED_OUTPUTS = 3
_MOST_ADAPTIVE_STAGES = _HOPPER_SMEM // ((128 + WIDTHS[-1]) * TILE_K)  # At the least width.
_MOST_EARLY_SCALES = 9  # Each takes three of the 40 registers that a fetching lane has.


@dataclass(frozen=True)
class WgmmaLayout(WarpgroupLayout):
    tiling: WgmmaTiling
    staged_inputs: tuple[ir.Tensor, ...] = ()  # Copied to shared memory during the products.
    narrower: tuple["WgmmaLayout", ...] = ()
    suffix: str = ""

    instruction = "wgmma"
    template = "gemm/wgmma/kernel.j2"
    overlaps = spare_warp = unmasked_interior = True
    overhead_columns = cost.OVERHEAD_COLUMNS

    # Legality.

    @classmethod
    def runs_on(cls, target: Target) -> bool:
        return target.has_wgmma

    @classmethod
    def candidates(
        cls, work: TilePass, schedule: ir.Schedule, target: Target, aligned: bool
    ) -> Iterator["WgmmaLayout"]:
        allowed = KNOBS["gemm"] | dict(schedule.knobs)
        for tiling in tilings(work, allowed):
            plain = cls(work, tiling, aligned, target.smem_limit)
            for layout in plain._legal(schedule, allowed["stages"]):
                if not tiling.adaptive:
                    yield layout
                elif narrower := layout._narrowed(schedule, target.smem_limit):
                    yield replace(layout, narrower=narrower)

    def _legal(self, schedule: ir.Schedule, stages: Sequence[int]) -> list["WgmmaLayout"]:
        """The [m, n] inputs are staged if there is room, and held where that gains a stage."""
        if self.registers > self._most_registers:
            return []
        staged = replace(self, staged_inputs=self.matrix_inputs)
        found = staged._depths(schedule, stages) if staged.staged_inputs else []
        if found and not self.held_inputs:
            return found
        most = max((layout.tiling.stages for layout in found), default=0)
        return found + [x for x in self._depths(schedule, stages) if x.tiling.stages > most]

    def _narrowed(self, schedule: ir.Schedule, room: int) -> tuple["WgmmaLayout", ...]:
        """At each lesser width that is legal, with as many stages as are of use there."""
        found = []
        for width in WIDTHS[WIDTHS.index(self.tiling.tile_n) + 1 :]:
            tiling = replace(self.tiling, tile_n=width)
            plain = WgmmaLayout(self.work, tiling, self.aligned, room, suffix=str(width))
            whole = not (self.work.fused_block and width % self.work.fused_block)
            if whole and all(map(plain.partner, self.work.distances)):
                found += plain._legal(schedule, KNOBS["gemm"]["stages"])[:1]
        return tuple(found)

    def _depths(self, schedule: ir.Schedule, stages: Sequence[int]) -> list["WgmmaLayout"]:
        """With the most stages that are of use, if it is legal with any."""
        tiling, ring = self.tiling, self.stage_bytes + self.scale_bytes
        spare = self.room - self.inbox_bytes  # An upper bound, which saves trying most counts.
        legal = (
            deeper
            for count in sorted(stages, reverse=True)
            if count * ring <= spare
            and count > 2 * tiling.streaming  # Two are filled while a third is held.
            and (deeper := replace(self, tiling=replace(tiling, stages=count))._fit(schedule))
        )
        if not (deepest := next(legal, None)):
            return []
        if self.fragments.transposed:  # Its stages are large, and fewer even out memory's service.
            fewer = 9 if tiling.streaming else 4
            return [deepest, *(other for other in legal if other.tiling.stages == fewer)]
        # A stage is worth less than the room to store outputs without waiting.
        return [(next(legal, None) if deepest._cramped else None) or deepest]

    def _fit(self, schedule: ir.Schedule) -> "WgmmaLayout | None":
        """Itself, or else with the least staging of outputs."""
        if self.meets(schedule, self.room):
            return self
        return least if (least := replace(self, room=0)).meets(schedule, self.room) else None

    @property
    def _cramped(self) -> bool:
        tiling = self.tiling
        outputs = tiling.tile_m * tiling.tile_n * sum(t.dtype.size for t in self.staged_outputs)
        return tiling.stages > 4 and 2 * self.staging_bytes < outputs * (1 + tiling.pingpong)

    @property
    def registers(self) -> int:
        return super().registers + self.tiling.columns // 2 // self.parts * self.work.promoted

    @cached_property
    def parts(self) -> int:
        """In how many a slab is multiplied. Halves take fewer registers to promote."""
        whole = super().registers + self.tiling.columns // 2
        tiling = self.tiling
        return 2 if tiling.run_ahead and tiling.slabs == 1 and whole > _MOST_REGISTERS else 1

    @property
    def _most_registers(self) -> int:
        """Finding a tile's matrix or job takes some, while fast sums are all in flight."""
        finding = self.work.stacked * (1 + self.tiling.stagger) + self.tiling.split_last
        return _MOST_REGISTERS - 16 * finding * (not self.work.promoted)

    @property
    def choices(self) -> tuple["WgmmaLayout", ...]:
        return self, *self.narrower

    def cycles(self, sizes: Sizes, target: Target) -> float:
        return cost.cycles(self, sizes, target.processors, cost.costs_for(self.work, sizes))

    def portable(self) -> Layout:
        tiling = WarpgroupTiling(self.tiling.tile_m, self.tiling.tile_n, self.tiling.stages)
        return MmaSyncLayout(self.work, tiling, self.aligned, self.room)

    # Clusters, and the loop along k.

    @cached_property
    def spanning(self) -> bool:
        return self.tiling.spans(self.work)

    @property
    def async_reduction(self) -> bool:
        """Whether a cluster's warps send each other their totals, with no barrier of them all."""
        return self.spanning and self.tiling.swapped

    @property
    def cluster_tiles(self) -> tuple[int, int]:
        return self.tiling.cluster_m, self.tiling.cluster_n

    @cached_property
    def turns(self) -> bool:
        """Whether a cluster along n lies along m instead, where its group has the rows for that."""
        tiling = self.tiling
        wide_pair = tiling.cluster_n == 2 and tiling.tile_n > tiling.tile_m
        return bool(self.work.group_sizes and tiling.run_ahead and wide_pair)

    @cached_property
    def sharers(self) -> tuple[int, int]:
        if self.turns:
            return 2, 2
        return 1 if self.spanning else self.tiling.cluster_n, self.tiling.cluster_m

    @cached_property
    def gathered(self) -> tuple[ir.Tensor, ...]:
        """The loader of rows also copies the scales, which it cannot convert."""
        loads = all(tensor.dtype == F32 for tensor in self.work.scales)
        return tuple(x.tensor for x in self.work.gathers if loads or x.tensor.indices == (ir.M,))

    @property
    def loads_rows(self) -> bool:
        return any(tensor.indices[1:] for tensor in self.gathered)

    @property
    def persistent(self) -> bool:
        """Whether a block takes one tile after another. A barrier of its cluster rules that out."""
        return self.tiling.cluster_k == 1 and (self.async_reduction or not self.spanning)

    @property
    def rests(self) -> bool:
        """Whether a warpgroup that is past its group's last row leaves the tile's products out."""
        tiling = self.tiling
        apart = not (tiling.stagger or self.spanning or tiling.cluster_k > 1)  # With no barrier.
        shared = tiling.tile_warpgroups == 2 and not tiling.swapped
        return bool(self.work.group_sizes) and shared and apart

    @property
    def trimmed(self) -> bool:
        """Whether loads stop at an operand's last row. In a stack, the next matrix follows."""
        return not self.work.stacked

    @property
    def paired(self) -> bool:
        """Whether two products of one left operand, such as a gate's, share each instruction.

        Their right operands lie in a stage as one of twice the width, and the left is read once.
        """
        work, tiling = self.work, self.tiling
        return (
            (len(work.products), len(work.lefts), len(work.rights)) == (2, 1, 2)
            and not (work.promoted or tiling.swapped)
            and 2 * tiling.columns <= _MOST_COLUMNS
            and work.rights[0].dtype == work.rights[1].dtype
        )

    @property
    def instruction_shapes(self) -> list[tuple[int, bool]]:
        """Of the kernel's wgmmas: a thread's sums of one product, and whether it is `paired`."""
        shapes = ((x.tiling.columns // 2 // x.parts, x.paired) for x in self.choices)
        return list(dict.fromkeys(shapes))

    @property
    def step_k(self) -> int:
        return TILE_K * self.tiling.cluster_k

    @property
    def early_steps(self) -> int:
        """How many blocks of k to prefetch, or with `streaming`, the fewest pairs."""
        work = self.work
        return -(-_EARLY_BYTES // (work.row_bytes * len(work.rights) * self.tiling.tile_n))

    def last_wave(self, sizes: Sizes, processors: int) -> LastWave:
        tiling = self.tiling
        tiles = -(-sizes.m // (tiling.tile_m * tiling.cluster_m))
        tiles *= -(-sizes.n // (tiling.tile_n * tiling.cluster_n))
        return last_wave(tiles, processors // tiling.cluster, self.steps(sizes.k), tiling.split_k)

    # Block scales.

    def scale_depth(self, tensor: ir.Tensor) -> int:
        """How much of k shares one value of a block scale. One that lacks k never moves on."""
        return block_along(tensor, "k") or TILE_K

    def _tile_scales(self, tensor: ir.Tensor) -> int:
        return self.tiling.tile_m * self.tiling.tile_n // math.prod(self.scale_grain(tensor))

    @property
    def early_scales(self) -> dict[ir.Tensor, int]:
        """How many of each block scale a lane fetches before their stage is free."""
        found, left = {}, _MOST_EARLY_SCALES
        for tensor in sorted(() if self.loads_rows else self.work.scales, key=self._tile_scales):
            # Its stride along k must fit 32 bits.
            huge = [index.name for index in tensor.indices] in (["k", "m", "n"], ["k", "n", "m"])
            found[tensor] = 0 if huge else min(-(-self._tile_scales(tensor) // 32), left)
            left -= found[tensor]
        return found

    @cached_property
    def copied_scales(self) -> dict[ir.Tensor, str]:
        """Those that TMA takes where they are aligned, and the axis along which each is dense.

        Fetching them would slow only a kernel that keeps the tensor cores as busy as `run_ahead`.
        """
        axes = {(ir.Index("k", TILE_K), ir.Index(axis)): axis for axis in "mn"}
        fetched = (t for t in self.early_scales if self.tiling.run_ahead and t.dtype == F32)
        return {tensor: axes[tensor.indices] for tensor in fetched if tensor.indices in axes}

    @property
    def looks_ahead(self) -> bool:
        """Whether a thread has the registers to read the next stage's scales during this one."""
        return self.scale_registers <= min(12, _MOST_REGISTERS - self.registers)

    @property
    def scale_bytes(self) -> int:
        """For one stage."""
        counts = list(map(self._tile_scales, self.work.scales))
        count = sum(each + -each % 4 for each in counts) if self.copied_scales else sum(counts)
        return 4 * (count + -count % 4)

    # The epilogue.

    @cached_property
    def fragments(self) -> FragmentLayout:
        own = super().fragments
        if not self.spanning:
            return own
        return replace(
            own,
            leads_block=f"{own.leads_block} && corner.n % {self.work.fused_block} == 0",
            block_waves=own.block_waves * self.tiling.cluster_n,
            join_all="reduce_cluster_async({totals}, {join}, {reduction}, round)"
            if self.async_reduction
            else "reduce_cluster({totals}, {join}, {reduction})",
        )

    @property
    def equations(self) -> tuple[ir.Equation, ...]:
        return tuple(replace(each, expr=quickened(each.expr)) for each in self.work.equations)

    @property
    def finished_at_once(self) -> int:
        """Of a thread's sums, with `run_ahead`: a batch's, unless partners lie in another part."""
        columns, blocks = self.tiling.columns, (1 << d.bit_length() for d in self.work.distances)
        apart = any(columns // self.parts % block for block in blocks)
        return columns // 2 // (1 if apart else self.parts)

    @property
    def predicated(self) -> bool:
        return self.tiling.swapped

    @cached_property
    def staged_outputs(self) -> tuple[ir.Tensor, ...]:
        """They leave through shared memory and TMA, widest first."""
        if not self.aligned or self.tiling.swapped:
            return ()
        # TMA sees a batch as one matrix, which a view of a batch need not be.
        whole = [t for t in self.work.writes if is_real_matrix(t) and not (t.strided and t.stacked)]
        return tuple(sorted(whole, key=lambda t: -t.dtype.size)[:_MOST_STAGED_OUTPUTS])

    @property
    def spare_registers(self) -> int:
        return self._most_registers - self.registers

    @property
    def held_inputs(self) -> tuple[Held, ...]:
        return () if self.staged_inputs else super().held_inputs

    def read(self, tensor: ir.Tensor, spelling: Spelling) -> str:
        if tensor not in self.staged_inputs:
            return super().read(tensor, spelling)
        place = ("row_of(0, i)", "column_of(i)")
        m, n = reversed(place) if self.tiling.swapped else place
        return f"of_widen(staged_inputs().{spelling.field(tensor)}[s][{m}][{n}])"

    # Shared memory.

    @property
    def staged_shape(self) -> tuple[int, int]:
        """A warp's share of a slab, along m and along n."""
        return (self.tiling.columns, 16) if self.tiling.swapped else (16, self.tiling.columns)

    def staged_pitch(self, tensor: ir.Tensor) -> int:
        """Of an input, in elements. It puts the rows that are read together in different banks."""
        size = tensor.dtype.size
        return (self.staged_shape[1] * size | (32 if size == 4 else 16)) // size

    @property
    def inputs_bytes(self) -> int:
        """For every warp's share of the staged inputs, with room to align them."""
        row = sum(self.staged_pitch(tensor) * tensor.dtype.size for tensor in self.staged_inputs)
        rows = 4 * self.tiling.warpgroups * self.tiling.slabs * self.staged_shape[0]
        return row and rows * row + 16

    @property
    def inputs_start(self) -> int:
        return (self._own_bytes - self.totals_bytes - self.inputs_bytes + 15) // 16 * 16

    @property
    def totals_start(self) -> int:
        return (self._own_bytes - self.totals_bytes + 15) // 16 * 16

    @property
    def most_stages(self) -> int:
        """That have barriers, which an adaptive kernel's widths share."""
        return _MOST_ADAPTIVE_STAGES if self.tiling.adaptive else self.tiling.stages

    @property
    def _barrier_bytes(self) -> int:
        """Two for each stage and one for the inbox. With `run_ahead`, corners follow."""
        barriers = 8 * (2 * self.most_stages + 1)
        return barriers + (8 + 16 * self.most_stages) * self.tiling.run_ahead

    @property
    def _own_bytes(self) -> int:
        """Before what an adaptive kernel's widths share."""
        return self.smem - self._barrier_bytes * self.tiling.adaptive

    @property
    def barriers_start(self) -> int:
        if self.tiling.adaptive:
            return max(each._own_bytes for each in self.choices)
        return self.smem - self.totals_bytes - self.inputs_bytes - self._barrier_bytes

    @property
    def sums_bytes(self) -> int:
        return self.tiling.tile_m * self.tiling.tile_n * 4 * len(self.work.products)

    @cached_property
    def scattered(self) -> bool:
        """Whether each block of a split finishes some of the warps, as one has no room for all."""
        tiling = self.tiling
        crowded = (tiling.cluster_k - 1) * self.sums_bytes + 2 * self.stage_bytes > _HOPPER_SMEM
        return crowded and not tiling.swapped and tiling.cluster_k in range(2, tiling.waves + 1)

    @cached_property
    def inbox_bytes(self) -> int:
        """For the sums that the other blocks of a split send."""
        tiling = self.tiling
        return (
            (tiling.cluster_k - 1) * self.sums_bytes // (tiling.cluster_k if self.scattered else 1)
        )

    @property
    def totals_bytes(self) -> int:
        tiling = self.tiling
        reductions = sum(isinstance(e.expr, ir.Reduce) for e in self.work.equations)
        if self.async_reduction:  # Two of the kernel's ClusterTotals for each.
            return 2 * reductions * (4 * self.fragments.block_waves * tiling.columns + 16) + 16
        if self.spanning:
            return 4 * reductions * tiling.cluster_n * tiling.tile_m + 16
        return super().totals_bytes

    @cached_property
    def _fixed_bytes(self) -> int:
        tiling = self.tiling
        ring = tiling.stages * (self.stage_bytes + self.scale_bytes)
        edges = tiling.warpgroups * self.column_bytes + self.inputs_bytes + self.totals_bytes
        return ring + self.inbox_bytes + edges + self._barrier_bytes

    def _buffer_bytes(self, piece: int) -> int:
        """For 16 rows of every staged output. A swizzle repeats after 8 rows of the widest."""
        sizes = [piece * tensor.dtype.size for tensor in self.staged_outputs]
        return -(-2 * sum(sizes) // sizes[0]) * 8 * sizes[0]

    @cached_property
    def staging(self) -> tuple[int, int, int]:
        """Each warp stores pieces of this many columns, through so many buffers of this size."""
        if not self.staged_outputs:
            return 0, 0, 0
        tiling = self.tiling
        spare = (self.room - self._fixed_bytes) // (4 * tiling.warpgroups)
        widest = min(128 // self.staged_outputs[0].dtype.size, tiling.columns)
        for piece in (width for width in (128, 64, 32, 16) if width <= widest):
            size = self._buffer_bytes(piece)
            pieces = tiling.slabs * (tiling.columns // piece + (tiling.columns % piece).bit_count())
            if spare // size >= min(2, pieces):
                return piece, min(spare // size, pieces), size
        return 16, 1, self._buffer_bytes(16)

    @property
    def piece_widths(self) -> list[int]:
        """Whole pieces, then the powers of two that make up the rest of the tile's width."""
        piece = self.staging[0]
        return [piece, *(w for w in (64, 32, 16) if self.tiling.columns % piece & w)]

    @property
    def staging_bytes(self) -> int:
        _, buffers, size = self.staging
        return 4 * self.tiling.warpgroups * buffers * size

    @cached_property
    def smem(self) -> int:
        return self._fixed_bytes + self.staging_bytes

    # The launch.

    @property
    def threads(self) -> int:
        """The producer is a whole warpgroup if it gives up registers, or fetches scales or rows."""
        consumers = self.tiling.warpgroups
        return 128 * consumers + (
            128 if consumers == 2 or self.work.scales or self.loads_rows else 32
        )

    fields, grid = launch.fields, launch.grid
