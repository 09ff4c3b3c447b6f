"""Predicts an mma.sync kernel's time, in cycles of one multiprocessor.

The constants are borrowed from the wgmma kernel on an H100, so this only ranks schedules.
"""

from opforge.lowering.gemm.passes import TILE_K
from opforge.lowering.gemm.sizes import Sizes
from opforge.lowering.gemm.warpgroups import WarpgroupLayout

_MACS, _SMEM_RATE, _FILL_RATE, _DRAM_RATE = 4096, 128, 64, 2000  # Per cycle; the last 3 in bytes.
_LAUNCH, _TILE, _EPILOGUE, _LATENCY, _LEAST_STEP = 3300, 140, 120, 1100, 200
_UNHIDDEN = 0.28  # The share of the lesser of memory and arithmetic.


def cycles(layout: WarpgroupLayout, sizes: Sizes, processors: int) -> float:
    work, tiling = layout.work, layout.tiling
    down, m, g = sizes.expected(tiling.tile_m, bool(work.group_sizes))
    rounds = -(-down * -(-sizes.n // tiling.tile_n) // processors)
    each = 0.11 * len(work.products) + 0.49 * len(work.writes)
    epilogue = _EPILOGUE + tiling.tile_m * tiling.tile_n * each
    main = _TILE + layout.steps(sizes.k) * _step(layout)
    busy = rounds * (main + epilogue + _LAUNCH * (rounds > 1))
    operands = sizes.k * (m * len(work.lefts) + g * sizes.n * len(work.rights))
    memory = operands / _DRAM_RATE + epilogue
    return max(busy, memory) + _UNHIDDEN * min(busy, memory) + _LAUNCH


def _step(layout: WarpgroupLayout) -> float:
    """One block of k of one tile."""
    work, tiling = layout.work, layout.tiling
    slabs, columns = len(work.products) * tiling.rows // 64, tiling.columns
    slab = max(TILE_K * 64 * columns / _MACS, work.row_bytes * (64 + columns) / _SMEM_RATE)
    multiply = slabs * slab * (1 + 0.11 * (slabs == 1))
    if work.promoted:
        adding = slabs * (82 + 0.79 * columns) + 4 * tiling.warpgroups * layout.scale_registers
        multiply = max(multiply, (multiply + adding) / tiling.warpgroups) + 0.048 * adding
    left = work.row_bytes * len(work.lefts) * tiling.tile_m
    right = layout.stage_bytes - left
    fetch = max(layout.stage_bytes / _FILL_RATE, (_LATENCY + multiply) / (tiling.stages - 1))
    power = 0.0033 * left + 0.00064 * right
    return float((multiply**8 + fetch**8 + _LEAST_STEP**8) ** (1 / 8) + power)
