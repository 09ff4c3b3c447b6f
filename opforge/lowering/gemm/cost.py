"""Predicts a tile pass's time, in cycles of one multiprocessor. The constants are an H100's."""

from dataclasses import dataclass

from opforge.lowering.gemm.sizes import Sizes
from opforge.lowering.gemm.tiling import TILE_K, Layout

_MACS = 4096  # Per cycle, for FP8.
_SMEM_BYTES = 128  # Per cycle.


@dataclass(frozen=True)
class Costs:
    """Rates are in bytes per cycle, and the rest in cycles.

    They follow timings with row scales; `scale` is an estimate.
    """

    fill_rate: float = 76  # Into one multiprocessor.
    dram_rate: float = 2100  # For the chip.
    latency: float = 550  # From freeing a stage to having it full again.
    step: float = 120  # The least that a block of k takes.
    left_byte: float = 0.001  # Moving a byte takes power, and so clock speed.
    right_byte: float = 0.002  # Weights are more often cold.
    promotion: float = 68  # For each batch of multiplications.
    promoted_column: float = 0.42
    scale: float = 4  # For each block scale that a thread holds.
    unhidden: float = 0.09  # The share of promotion that another group does not hide.
    alone: float = 0.09  # What one slab at a time loses, as a share.
    tile: float = 250  # To start one.
    epilogue: float = 200
    element: float = 0.07
    direct_element: float = 0.14  # For each output that is not staged.
    cluster: float = 120
    split: float = 1100
    inbox_byte: float = 0.01
    overlap: float = 0.08  # The share of the lesser of memory and arithmetic that is not hidden.
    launch: float = 3300


H100 = Costs()


def cycles(layout: Layout, sizes: Sizes, processors: int, costs: Costs = H100) -> float:
    work, tiling = layout.work, layout.tiling
    down, m, g = sizes.expected(tiling.tile_m * tiling.cluster_m, bool(work.group_sizes))
    tiles_m, n, k = down * tiling.cluster_m, sizes.n, sizes.k
    tiles_n = _ceil(n, tiling.tile_n * tiling.cluster_n) * tiling.cluster_n
    blocks = tiles_m * tiles_n * tiling.split_k
    # Wide clusters cannot use the multiprocessors that are left over in each part of the chip.
    waves = _ceil(blocks, processors if tiling.cluster <= 2 else processors * 10 // 11)
    epilogue = _epilogue(layout, costs)
    main = costs.tile + _ceil(k, TILE_K * tiling.split_k) * _step(layout, costs)
    if tiling.pingpong:
        busy = (waves - 1) * max(main, (main + epilogue) / 2) + main + 1.2 * epilogue
    else:
        busy = waves * (main + epilogue)
    memory = k * (m * len(work.lefts) + g * n * len(work.rights)) / costs.dram_rate + epilogue
    fixed = costs.launch + costs.cluster * (tiling.cluster - 1) ** 0.5
    return float(max(busy, memory) + costs.overlap * min(busy, memory) + fixed)


def _ceil(a: int, b: int) -> int:
    return -(-a // b)


def _step(layout: Layout, costs: Costs) -> float:
    """One block of k of one tile."""
    work, tiling = layout.work, layout.tiling
    batches = len(work.products) * tiling.rows // 64
    batch = TILE_K * max(64 * tiling.columns / _MACS, (64 + tiling.columns) / _SMEM_BYTES)
    multiply = batches * batch * (1 + costs.alone * (batches == 1))
    if work.promoted:
        # A group leaves the tensor cores idle while it adds, unless another one fills in.
        adding = batches * (costs.promotion + costs.promoted_column * tiling.columns)
        adding += costs.scale * tiling.team * layout.scale_registers
        multiply = max(multiply, (multiply + adding) / tiling.team) + costs.unhidden * adding
    left = TILE_K * len(work.lefts) * tiling.tile_m
    right = TILE_K * len(work.rights) * tiling.tile_n
    fetch = max((left + right) / costs.fill_rate, (costs.latency + multiply) / (tiling.stages - 1))
    power = costs.left_byte * left / tiling.cluster_n + costs.right_byte * right / tiling.cluster_m
    # Near the point where two limits meet, each slows the other.
    return float((multiply**8 + fetch**8 + costs.step**8) ** (1 / 8) + power)


def _epilogue(layout: Layout, costs: Costs) -> float:
    work, tiling = layout.work, layout.tiling
    direct = len(work.writes) - len(layout.staged_outputs)
    each = costs.element * len(work.products) + costs.direct_element * direct
    gather = costs.split + costs.inbox_byte * layout.inbox_bytes if tiling.split_k > 1 else 0
    return costs.epilogue + tiling.tile_m * tiling.tile_n * each + gather
