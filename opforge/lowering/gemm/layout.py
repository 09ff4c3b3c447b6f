"""The registers and shared memory that a pass takes under an NVIDIA tiling."""

import math
from dataclasses import dataclass
from functools import cached_property

from opforge.dsl import ir
from opforge.lowering.gemm.holding import Edges, Holding, block_along, cuda_holding
from opforge.lowering.gemm.last_wave import LastWave, last_wave
from opforge.lowering.gemm.passes import M, N, TilePass
from opforge.lowering.gemm.sizes import Sizes
from opforge.lowering.gemm.tiling import TILE_K, Tiling
from opforge.lowering.targets import TARGETS

EDITION = 4  # The newest of `Layout.edition`.
_HOPPER_SMEM = TARGETS["sm_90"].smem_limit
_EARLY_BYTES = 32768  # What memory can send one block in the gap between two kernels.
_MOST_STAGED_OUTPUTS = 3
_MOST_EARLY_SCALES = 9  # Each takes three of the 40 registers that a fetching lane has.


@dataclass(frozen=True)
class Layout(Edges):
    """Where a pass keeps things under a tiling. `room` is the shared memory that it may use."""

    work: TilePass
    tiling: Tiling
    wgmma: bool
    aligned: bool  # Whether the rows of every [m, n] output start at multiples of 16 bytes.
    room: int
    newest: int = EDITION  # With less, its code is that of an earlier release.
    copies: bool = False  # Whether it has `copied_inputs`, for which there may be no room.

    @cached_property
    def spanning(self) -> bool:
        """Whether a fused block lies across the tiles of a cluster."""
        return self.tiling.spans(self.work)

    @cached_property
    def sharers(self) -> tuple[int, int]:
        """How many blocks each load a part of the left operand for all, and of the right."""
        return 1 if self.spanning else self.tiling.cluster_n, self.tiling.cluster_m

    @property
    def persistent(self) -> bool:
        """Whether a block takes one tile after another. A barrier of its cluster rules that out."""
        return self.wgmma and self.tiling.cluster_k == 1 and (self.posts or not self.spanning)

    @property
    def posts(self) -> bool:
        return self.spanning and self.tiling.swapped

    @cached_property
    def holding(self) -> Holding:
        return cuda_holding(self.tiling, self.work)

    @cached_property
    def edition(self) -> int:
        tiling = self.tiling
        if tiling.streaming:
            return 4
        if self.wgmma and self.newest > 2:
            return 3
        later = tiling.stagger or tiling.split_last or tiling.prefetch
        return 2 if later or self.scattered or self.holding.joiner else 1

    @property
    def trimmed(self) -> bool:
        """Whether loads stop at an operand's last row. In a stack, the next matrix follows."""
        return self.edition > 2 and not self.work.stacked

    @property
    def predicated(self) -> bool:
        return self.edition > 2 and self.tiling.swapped

    @property
    def instruction(self) -> str:
        return "wgmma" if self.wgmma else "mma.sync"

    @property
    def precise(self) -> bool:
        return self.work.promoted

    @property
    def column_axis(self) -> str:
        return self.tiling.axes[1]

    @property
    def step_k(self) -> int:
        """How much of k a cluster takes in one step."""
        return TILE_K * self.tiling.cluster_k

    def steps(self, k: int) -> int:
        """A block's share of k. Fast sums start by multiplying, so with no k they take zeros."""
        return max(-(-k // self.step_k), int(not self.precise))

    def last_wave(self, sizes: Sizes, processors: int) -> LastWave:
        tiling = self.tiling
        tiles = -(-sizes.m // (tiling.tile_m * tiling.cluster_m))
        tiles *= -(-sizes.n // (tiling.tile_n * tiling.cluster_n))
        return last_wave(tiles, processors // tiling.cluster, self.steps(sizes.k), tiling.split_k)

    def stage_rows(self, rows: int) -> int:
        return rows

    @cached_property
    def staged_outputs(self) -> tuple[ir.Tensor, ...]:
        """Those that leave through shared memory and the copy engine, widest first."""
        if not (self.wgmma and self.aligned) or self.tiling.swapped:
            return ()
        whole = [tensor for tensor in self.work.writes if tensor.indices == (M, N)]
        return tuple(sorted(whole, key=lambda t: -t.dtype.size)[:_MOST_STAGED_OUTPUTS])

    @cached_property
    def matrix_inputs(self) -> tuple[ir.Tensor, ...]:
        return tuple(tensor for tensor in self.work.reads if tensor.indices == (M, N))

    @property
    def copied_inputs(self) -> tuple[ir.Tensor, ...]:
        return self.matrix_inputs if self.copies and self.wgmma else ()

    @property
    def patch(self) -> tuple[int, int]:
        """A warp's share of a slab, along m and along n."""
        return (self.tiling.columns, 16) if self.tiling.swapped else (16, self.tiling.columns)

    def patch_pitch(self, tensor: ir.Tensor) -> int:
        """In elements. It puts the rows that are read together in different banks."""
        size = tensor.dtype.size
        return (self.patch[1] * size | (32 if size == 4 else 16)) // size

    @property
    def patches_bytes(self) -> int:
        """For every warp's patches of the copied inputs, with room to align them."""
        row = sum(self.patch_pitch(tensor) * tensor.dtype.size for tensor in self.copied_inputs)
        return row and 4 * self.tiling.groups * self.tiling.slabs * self.patch[0] * row + 16

    @property
    def patches_start(self) -> int:
        return (self.smem - self.totals_bytes - self.patches_bytes + 15) // 16 * 16

    def scale_grain(self, tensor: ir.Tensor) -> tuple[int, int]:
        """How many rows and columns of any tile share one value of a block scale."""
        tiling = self.tiling
        along_rows, along_columns = (block_along(tensor, axis) or 0 for axis in tiling.axes)
        return math.gcd(along_rows, tiling.rows), math.gcd(along_columns, tiling.columns)

    def scale_counts(self, tensor: ir.Tensor) -> tuple[int, int]:
        """How many values of a block scale a thread holds, along rows and along columns."""
        tiling, (high, wide) = self.tiling, self.scale_grain(tensor)
        rows = 1 if high == tiling.rows else 2 * tiling.slabs
        return rows, tiling.columns // (4 if wide % 8 else wide)

    def scale_column(self, tensor: ir.Tensor) -> str:
        """Which of those along columns belongs to element `i`."""
        count = self.scale_counts(tensor)[1]
        return "i / 4 * 2 + i % 2" if count == self.tiling.columns // 4 else f"i / (HELD / {count})"

    def scale_depth(self, tensor: ir.Tensor) -> int:
        """How much of k shares one value of a block scale. One that lacks k never moves on."""
        return block_along(tensor, "k") or TILE_K

    def _tile_scales(self, tensor: ir.Tensor) -> int:
        return self.tiling.tile_m * self.tiling.tile_n // math.prod(self.scale_grain(tensor))

    @property
    def early_scales(self) -> dict[ir.Tensor, int]:
        """How many of each block scale a lane fetches before their stage is free."""
        found, left = {}, _MOST_EARLY_SCALES
        for tensor in sorted(self.work.scales, key=self._tile_scales):
            # Its stride along k must fit 32 bits.
            huge = [index.name for index in tensor.indices] in (["k", "m", "n"], ["k", "n", "m"])
            found[tensor] = 0 if huge else min(-(-self._tile_scales(tensor) // 32), left)
            left -= found[tensor]
        return found

    @property
    def looks_ahead(self) -> bool:
        """Whether a thread has the registers to read the next stage's scales during this one."""
        return self.scale_registers <= 12 and self.registers + self.scale_registers <= 208

    @property
    def scale_bytes(self) -> int:
        """For one stage."""
        count = sum(map(self._tile_scales, self.work.scales))
        return 4 * (count + -count % 4) if self.wgmma else 0

    @cached_property
    def scale_registers(self) -> int:
        return sum(rows * columns for rows, columns in map(self.scale_counts, self.work.scales))

    @property
    def registers(self) -> int:
        """Of one thread, for accumulators and scales; addresses and the like come on top."""
        held = self.tiling.columns // 2
        partial = held if self.work.promoted and self.wgmma else 0
        sums = held * self.tiling.slabs * len(self.work.products)
        return sums + partial + self.scale_registers

    @cached_property
    def stage_bytes(self) -> int:
        work, tiling = self.work, self.tiling
        return TILE_K * (len(work.lefts) * tiling.tile_m + len(work.rights) * tiling.tile_n)

    @property
    def early_steps(self) -> int:
        """How many blocks of k to prefetch, or with `streaming`, the fewest pairs."""
        return -(-_EARLY_BYTES // (TILE_K * len(self.work.rights) * self.tiling.tile_n))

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
        senders = tiling.cluster_k - 1 if self.wgmma else 0
        return senders * self.sums_bytes // (tiling.cluster_k if self.scattered else 1)

    @property
    def parcel_bytes(self) -> int:
        """In scratch, for one piece of a cluster's tiles: each warp's sums, and a flag's line."""
        return self.tiling.cluster * (self.sums_bytes + 128 * self.tiling.waves)

    @property
    def totals_bytes(self) -> int:
        """Where the totals of reductions are joined, with room to align it."""
        tiling = self.tiling
        reductions = sum(isinstance(e.expr, ir.Reduce) for e in self.work.equations)
        if self.posts:  # Two of the kernel's Mailbox for each.
            return 2 * reductions * (4 * self.holding.block_waves * tiling.columns + 16) + 16
        if self.spanning:
            return 4 * reductions * tiling.cluster_n * tiling.tile_m + 16
        return 4 * tiling.waves * tiling.columns + 16 if self.holding.transposed else 0

    @property
    def totals_start(self) -> int:
        return (self.smem - self.totals_bytes + 15) // 16 * 16

    @property
    def column_bytes(self) -> int:
        """For one group."""
        return self.tiling.columns * sum(tensor.dtype.size for tensor in self.column_inputs)

    @cached_property
    def _fixed_bytes(self) -> int:
        tiling = self.tiling
        barriers = 8 * (2 * tiling.stages + 1) if self.wgmma else 0
        ring = tiling.stages * (self.stage_bytes + self.scale_bytes)
        edges = tiling.groups * self.column_bytes + self.patches_bytes + self.totals_bytes
        return ring + self.inbox_bytes + edges + barriers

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
        spare = (self.room - self._fixed_bytes) // (4 * tiling.groups)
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
        return 4 * self.tiling.groups * buffers * size

    @cached_property
    def smem(self) -> int:
        return self._fixed_bytes + self.staging_bytes
