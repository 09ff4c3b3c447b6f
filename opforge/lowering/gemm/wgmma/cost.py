"""Predicts a tile pass's time, in cycles of one multiprocessor. The constants are an H100's."""

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from opforge.lowering.gemm.passes import TILE_K, TilePass, is_real_matrix
from opforge.lowering.gemm.sizes import Sizes

if TYPE_CHECKING:
    from opforge.lowering.gemm.wgmma.layout import WgmmaLayout

_MACS = 4096  # Per cycle, for FP8.
_SMEM_BYTES = 128  # Per cycle.
_LANES, _SPECIAL_LANES = 128, 16  # That start an instruction, or a special function, in a cycle.
# For an adaptive kernel's choice: a tile of 128 rows takes as long as its columns and so many more.
OVERHEAD_COLUMNS = 32


@dataclass(frozen=True)
class Costs:
    """Rates are in bytes per cycle, and the rest in cycles.

    They are fitted to timings with row scales; `scale`, `stores` and the reads are estimates.
    """

    fill_rate: float = 64  # Into one multiprocessor.
    dram_rate: float = 2000  # For the chip.
    apart: float = 0.32  # The extra share for weights that several clusters want at once.
    latency: float = 1100  # From freeing a stage to having it full again.
    step: float = 200  # The least that a block of k takes.
    left_byte: float = 0.0033  # Moving a byte takes power, and so clock speed.
    right_byte: float = 0.00064
    lockstep: float = 0.022  # What two blocks that share loads lose by waiting, as a share.
    promotion: float = 82  # For each batch of multiplications.
    promoted_column: float = 0.79
    scale: float = 4  # For each block scale that a thread holds.
    unhidden: float = 0.048  # The share of promotion that another warpgroup does not hide.
    alone: float = 0.11  # What one slab at a time loses, as a share.
    tile: float = 140  # To start one.
    epilogue: float = 120
    element: float = 0.11
    stores: float = 0.07  # The part of `element` that a long epilogue's arithmetic does not hide.
    direct_element: float = 0.49  # For each output that is not staged.
    staged_read: float = 0.06  # For each [m, n] input.
    held_read: float = 0.09
    direct_read: float = 0.5
    lookup: float = 1.35  # For each that is not held.
    crowded_read: float = 2.5  # With no registers to spare, the loads go one at a time.
    last_epilogue: float = 0.48  # The share that a ping-pong leaves exposed at the end.
    unstaggered: float = 0.68  # The share of an epilogue that a stagger does not hide.
    pause: float = 0.39  # The share of the ring that a stagger has left when memory is done.
    cluster: float = 390
    split: float = 790
    inbox_byte: float = 0.019
    span: float = 340  # To join the totals of a cluster's tiles.
    jobs: float = 420  # To find the parts of a last wave.
    piece: float = 1100  # To fetch one of them.
    overlap: float = 0.28  # The share of the lesser of memory and arithmetic that is not hidden.
    launch: float = 3300
    prefetch: float = 990  # What it saves.
    streamed: float = 0.025  # The share of the weights' time that streaming saves.
    brief: float = 200  # What it loses if the stages hold all of a tile's k.
    dropped: float = 0.1  # The extra share if other tiles want what L2 drops first.
    paired_step: float = 230  # In place of `step`, when stages are filled in pairs.
    written_byte: float = 0  # What a byte of an output takes from memory, against one that is read.
    cramped: float = 0  # Its extra share, for the part of a tile that the staging does not hold.
    gathered_row: float = 0  # For each block of k.
    doubt: int = 0  # How many fewer rows of tiles than expected the groups may well have.
    ragged: float = 0  # Its extra share, where a tile's rows end inside a line of 128 bytes.
    ahead: float = -0.02  # The share of a step that `run_ahead` saves. It takes scales to gain.
    ahead_start: float = 1900  # What it loses once, to its longer code and its spare last batch.
    adapting: float = 600  # To count the groups' tiles, and pick their width.
    async_span: float = 700  # To exchange the totals of a cluster's warps.


H100 = Costs()
# Fitted to about 60 shapes with block scales, dense from 512 rows and grouped from 64 rows each.
BLOCK_SCALED = replace(
    H100,
    fill_rate=62,
    dram_rate=2250,
    apart=0.15,
    latency=1370,
    left_byte=0.0015,
    right_byte=0.00106,
    lockstep=0.016,
    promotion=74,
    promoted_column=0.44,
    scale=8.5,
    unhidden=0.36,
    epilogue=0,
    element=0.035,
    stores=0.043,
    direct_read=2,
    last_epilogue=0.4,
    overlap=0.4,
    written_byte=1.04,
    cramped=0.35,
    ragged=0.083,
    ahead=0.067,
    doubt=2,
)
# Fitted to the two GEMMs of five mixtures with block scales, from 1 to 4,096 tokens.
ROUTED = replace(
    H100,
    written_byte=0.37,
    gathered_row=1.6,
    streamed=0.064,
    overlap=0.22,
    direct_element=0.093,
    promotion=49,
    brief=330,
    dram_rate=2100,
    apart=0.22,
    cramped=0.78,
)


def costs_for(work: TilePass, sizes: Sizes) -> Costs:
    """Those that were fitted to such a problem. All of its layouts get the same."""
    if work.routed:
        return ROUTED
    many = sizes.m >= 64 * sizes.g if work.group_sizes else sizes.m * sizes.g >= 512
    return BLOCK_SCALED if work.scales and many and not work.products[1:] else H100


def cycles(layout: "WgmmaLayout", sizes: Sizes, processors: int, costs: Costs = H100) -> float:
    work, tiling = layout.work, layout.tiling
    height = tiling.tile_m * tiling.cluster_m
    down, m, g = (
        sizes.routed(height) if work.routed else sizes.expected(height, bool(work.group_sizes))
    )
    # The sizes are those at the top of a bucket, and only the device knows the groups' own.
    downs = range(max(g, down - costs.doubt) if work.group_sizes else down, down + 1)
    times = (
        _cycles(
            picked(layout, each, sizes.n, processors), sizes, processors, costs, each, down, m, g
        )
        for each in downs
    )
    return sum(times) / len(downs) + costs.adapting * tiling.adaptive


def picked(layout: "WgmmaLayout", down: int, n: int, processors: int) -> "WgmmaLayout":
    """As its kernel picks, where the groups have so many tiles along m."""

    def time(each: "WgmmaLayout") -> int:
        width, cluster = each.tiling.tile_n, each.tiling.cluster_n
        waves = _ceil(down * _ceil(n, width * cluster), processors // cluster)
        return waves * (width + OVERHEAD_COLUMNS)

    return min(layout.choices, key=time)


def _cycles(
    layout: "WgmmaLayout",
    sizes: Sizes,
    processors: int,
    costs: Costs,
    actual: int,
    down: int,
    m: int,
    g: int,
) -> float:
    work, tiling = layout.work, layout.tiling
    across = _ceil(sizes.n, tiling.tile_n * tiling.cluster_n) * tiling.cluster
    # Wide clusters cannot use the multiprocessors that are left over in each part of the chip.
    usable = processors if tiling.cluster <= 2 else processors * 10 // 11
    steps, step, epilogue = layout.steps(sizes.k), _step(layout, costs), _epilogue(layout, costs)
    waves = _ceil(actual * across, usable)
    busy = _waves(layout, costs, waves, costs.tile + steps * step, epilogue, steps)
    if tiling.split_last:
        last = layout.last_wave(sizes, processors)
        busy += costs.jobs + last.pieces * costs.piece
        busy -= (steps - last.steps) * step if last.pieces else 0
    apart = down > g and tiling.cluster > tiling.cluster_m and not layout.turns
    weights = g * sizes.n * len(work.rights) * (1 + costs.apart * apart)
    again = 1 - g / down if work.routed else down > g  # The share of tiles that reread weights.
    weights *= 1 + tiling.streaming * (costs.dropped * again - costs.streamed * (1 - again))
    memory = sizes.k * (m * len(work.lefts) + weights) + m * sizes.n * _written(layout, costs)
    memory /= costs.dram_rate
    memory += epilogue + tiling.stagger * costs.pause * tiling.stages * step
    fixed = costs.launch + costs.cluster * (tiling.cluster - 1) ** 0.5
    fixed += costs.ahead_start * tiling.run_ahead - costs.prefetch * tiling.prefetch
    fixed += costs.brief * tiling.streaming * (steps <= tiling.stages)
    return float(max(busy, memory) + costs.overlap * min(busy, memory) + fixed)


def _waves(
    layout: "WgmmaLayout", costs: Costs, count: float, main: float, epilogue: float, steps: int
) -> float:
    """So many tiles in a row on one multiprocessor."""
    tiling = layout.tiling
    if tiling.pingpong:
        earlier = (count - 1) * max(main, (main + epilogue) / 2)
        return earlier + main + costs.last_epilogue * epilogue
    staggers = tiling.stagger and steps >= tiling.stages
    launch = costs.launch * (not layout.persistent and count > 1)
    return count * (main + epilogue * (costs.unstaggered if staggers else 1) + launch)


def _written(layout: "WgmmaLayout", costs: Costs) -> float:
    """What each element of the outputs takes from memory."""
    tiling, size = layout.tiling, sum(t.dtype.size for t in layout.work.writes if is_real_matrix(t))
    share = 1 + costs.ragged * (128 // math.gcd(tiling.tile_n * size, 128) - 1)
    if layout.staged_outputs:
        tiles = tiling.tile_m * tiling.tile_n * size * (1 + tiling.pingpong)
        share += costs.cramped * max(0, 1 - layout.staging_bytes / tiles)
    return costs.written_byte * size * share


def _ceil(a: int, b: int) -> int:
    return -(-a // b)


def _step(layout: "WgmmaLayout", costs: Costs) -> float:
    """One block of k of one tile."""
    work, tiling = layout.work, layout.tiling
    batches = len(work.products) * layout.parts * tiling.rows // 64
    columns = tiling.columns // layout.parts
    batch = max(TILE_K * 64 * columns / _MACS, work.row_bytes * (64 + columns) / _SMEM_BYTES)
    multiply = batches * batch * (1 + costs.alone * (batches == 1))
    if work.promoted:
        # A warpgroup leaves the tensor cores idle while it adds, unless another fills in.
        adding = batches * (costs.promotion + costs.promoted_column * columns)
        adding += costs.scale * tiling.tile_warpgroups * layout.scale_registers
        multiply = (
            max(multiply, (multiply + adding) / tiling.tile_warpgroups) + costs.unhidden * adding
        )
    multiply *= 1 - costs.ahead * tiling.run_ahead
    left = work.row_bytes * len(work.lefts) * tiling.tile_m
    right = work.row_bytes * len(work.rights) * tiling.tile_n
    fill = (left + right) / costs.fill_rate
    fetch = max(fill, (costs.latency + multiply) / (tiling.stages - 1 - tiling.streaming))
    fetch *= 1 + costs.lockstep * (layout.sharers != (1, 1))
    sharing_left, sharing_right = (1, 2) if layout.turns else layout.sharers
    power = costs.left_byte * left / sharing_left + costs.right_byte * right / sharing_right
    power += costs.gathered_row * tiling.tile_m * layout.loads_rows
    least = costs.paired_step if tiling.streaming else costs.step
    # Near the point where two limits meet, each slows the other.
    return float((multiply**8 + fetch**8 + least**8) ** (1 / 8) + power)


def _epilogue(layout: "WgmmaLayout", costs: Costs) -> float:
    work, tiling = layout.work, layout.tiling
    direct = len(work.writes) - len(layout.staged_outputs)
    issuing = max(work.arithmetic.instructions / _LANES, work.arithmetic.special / _SPECIAL_LANES)
    each = max(costs.element * len(work.products), costs.stores + issuing)
    each += costs.direct_element * direct
    direct_read = costs.crowded_read if tiling.run_ahead else costs.direct_read
    read = costs.staged_read if layout.staged_inputs else direct_read
    held = layout.held if layout.matrix_inputs or work.lookups else ()
    held_lookups = sum(x.lookup is not None for x in held)
    each += costs.held_read * len(held) + costs.lookup * (len(work.lookups) - held_lookups)
    each += read * (len(layout.matrix_inputs) + held_lookups - len(held))
    gather = costs.split + costs.inbox_byte * layout.inbox_bytes if tiling.cluster_k > 1 else 0
    gather += costs.async_span if layout.async_reduction else costs.span * layout.spanning
    return costs.epilogue + tiling.tile_m * tiling.tile_n * each + gather
