"""Predicts an MFMA kernel's time, in cycles of one compute unit.

The rates are the chips' published peaks and the latencies are estimates. Nothing is fitted to a
measurement, so this ranks schedules and predicts no speed.
"""

from typing import TYPE_CHECKING

from opforge.lowering.gemm.passes import TILE_K
from opforge.lowering.gemm.sizes import Sizes
from opforge.lowering.targets import Target

if TYPE_CHECKING:
    from opforge.lowering.gemm.mfma.layout import MfmaLayout

SIMDS = 4  # Of a compute unit.
# By the k of one instruction: its cycles, then bytes per cycle from LDS and from the chip's memory.
_RATES = {32: (16, 128, 2500), 128: (32, 256, 3400)}
_FILL_RATE = 64  # Bytes per cycle, from L2 into one compute unit.
_LATENCY, _LDS_LATENCY, _BARRIER = 1200, 130, 40
_VECTOR = 4  # For one arithmetic instruction of a wave.
_ELEMENT = 4  # Such instructions for each element of the epilogue.
_UNHIDDEN = 0.1  # The share of the lesser limits that the greatest does not hide.
_LAUNCH = 4000


def cycles(layout: "MfmaLayout", sizes: Sizes, target: Target) -> float:
    work, tiling, n, k = layout.work, layout.tiling, sizes.n, sizes.k
    tiles_m, m, g = sizes.expected(tiling.tile_m, bool(work.group_sizes))
    each = -(-tiles_m * -(-n // tiling.tile_n) // target.processors)
    rounds, rest = divmod(each, layout.resident)
    busy = rounds * _round(layout, layout.resident, k, target)
    busy += _round(layout, rest, k, target) if rest else 0
    memory = k * (m * len(work.lefts) + g * n * len(work.rights)) / _RATES[target.mfma_k][2]
    return _LAUNCH + _together(busy, memory)


def _together(*limits: float) -> float:
    return max(limits) + _UNHIDDEN * (sum(limits) - max(limits))


def _lead(layout: "MfmaLayout") -> float:
    """The steps that a load has, to arrive in."""
    lead = layout.tiling.stages - 1
    if not layout.tiling.direct:
        return lead
    # Rows are asked for during the start of a step, and block scales only one step ahead.
    return min(lead - 0.25, 1 if layout.promoted else lead)


def _round(layout: "MfmaLayout", tiles: int, k: int, target: Target) -> float:
    """For so many tiles side by side on one compute unit."""
    work, tiling, (instruction, lds_rate, _) = layout.work, layout.tiling, _RATES[target.mfma_k]
    wave_groups, rows = tiles * tiling.split_k, 16 * layout.slabs
    waves, held = wave_groups * tiling.waves, len(work.products) * rows * layout.columns // 64
    multiply = held // 4 * (TILE_K // target.mfma_k) * instruction
    own = _together(multiply, _VECTOR * held * layout.promoted)
    read = work.row_bytes * (len(work.lefts) * rows + len(work.rights) * layout.columns)
    # Another workgroup's waves fill the time that one spends at its barriers.
    if tiling.direct:  # It reads LDS between MFMAs, if it has slabs for both.
        stalls, writes = _LDS_LATENCY * (layout.slabs == 1) + 2 * _BARRIER, 1
    else:
        stalls, writes = _LDS_LATENCY + _BARRIER * (3 - layout.buffers), 2
    step = _together(
        max(own + stalls, -(-waves // SIMDS) * own + stalls / tiles),
        (waves * read + writes * wave_groups * layout.stage_bytes) / lds_rate,
        wave_groups * layout.stage_bytes / _FILL_RATE,
    )
    step = max(step, _LATENCY / _lead(layout))
    steps = layout.steps(k)
    steps += 0 if tiling.direct else -steps % (tiling.stages - 1)
    stores = sum(1 / layout.run if t in layout.staged_outputs else 1 for t in work.writes)
    epilogue = _VECTOR * held * (_ELEMENT + 16 * stores) + _LDS_LATENCY * tiling.split_k
    return _LATENCY + steps * step + -(-tiles * tiling.waves // SIMDS) * epilogue
