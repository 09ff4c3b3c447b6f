"""The passes and layouts that a GEMM's schedule and target allow."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial

from opforge.dsl import ir
from opforge.dsl.knobs import HOPPER_KNOBS, KNOBS
from opforge.dsl.reference import evaluate
from opforge.errors import VariantError
from opforge.lowering.gemm import mfma
from opforge.lowering.gemm.layout import EDITION, Layout
from opforge.lowering.gemm.mfma import MfmaLayout
from opforge.lowering.gemm.passes import Passes, TilePass, fusable_blocks, split
from opforge.lowering.gemm.tiling import Tiling
from opforge.lowering.targets import Target

PLAIN = HOPPER_KNOBS | {"split_k": 1}  # On the mma.sync kernel.
_REGISTERS = {True: 208, False: 128}  # For `Layout.registers`, with and without wgmma.

AnyLayout = Layout | MfmaLayout
Allowed = Mapping[str, tuple[int, ...]]


def legal_layouts(
    op: ir.Gemm,
    target: Target,
    aligned: bool,
    edition: int = EDITION,
    schedules: Sequence[ir.Schedule] = (),
) -> tuple[Passes, list[tuple[AnyLayout, ...]]]:
    """The passes that fuse the most, and the choices for each tile pass.

    `schedules` gives each pass its own, in place of the op's.
    """
    if target.cdna and not target.mfma_k and op.products:
        raise VariantError(
            f"{target.name} cannot run the FP8 GEMM {op.name}: its matrix cores have no FP8 "
            "instructions, which came with gfx942"
        )
    for fused_block in (*fusable_blocks(op), None):
        passes = split(op, fused_block)
        choices = [
            candidates(work, schedule, target, aligned, edition)
            for work, schedule in zip(passes.tiles, itertools.cycle(schedules or [op.schedule]))
        ]
        if all(choices):
            return passes, choices
    reasons = [constraint.reason for constraint in op.schedule.constraints]
    raise VariantError(
        f"the schedule of {op.name} allows no tiling that fits the registers and the "
        f"{target.smem_limit} bytes of shared memory of {target.name}"
        + "".join(f", and it requires: {reason}" for reason in reasons)
        + "; allow smaller tiles or fewer stages"
    )


@lru_cache(maxsize=256)
def candidates(
    work: TilePass, schedule: ir.Schedule, target: Target, aligned: bool, edition: int = EDITION
) -> tuple[AnyLayout, ...]:
    """The legal layouts that are worth a look."""
    if not target.mfma_k:
        return _cuda_candidates(work, schedule, target, aligned, edition)
    for usual in (True, False):
        fitting = mfma.layouts(work, schedule, target, aligned, usual)
        if legal := tuple(x for x in fitting if _meets(x, schedule, target.smem_limit)):
            return legal
    return ()


def _cuda_candidates(
    work: TilePass, schedule: ir.Schedule, target: Target, aligned: bool, edition: int
) -> tuple[Layout, ...]:
    allowed = KNOBS["gemm"] | dict(schedule.knobs)
    if not target.has_wgmma:
        allowed |= {knob: (value,) * (value in allowed[knob]) for knob, value in PLAIN.items()}
    layouts = (
        Layout(work, tiling, target.has_wgmma, aligned, target.smem_limit, edition)
        for tiling in _tilings(work, allowed)
    )
    depths = partial(_depths, schedule=schedule, stages=allowed["stages"])
    found: list[Layout] = []
    for layout in layouts:
        if layout.edition <= edition:
            copies = layout.edition > 2 and layout.matrix_inputs
            found += (copies and depths(replace(layout, copies=True))) or depths(layout)
    return tuple(found)


def _tilings(work: TilePass, allowed: Allowed) -> Iterator[Tiling]:
    """Unless the schedule insists, only a short tile prefetches: others gain too little."""
    names = ("tile_m", "tile_n", "cluster_m", "cluster_n", "split_k", "pingpong", "split_last")
    for values in itertools.product(*(allowed[name] for name in names)):
        plain = Tiling(**dict(zip(names, values, strict=True)))
        if plain.buildable and plain.waves in allowed["waves"]:
            short = plain.tile_m <= 64 and not plain.pingpong
            prefetches = sorted(allowed["prefetch"])[: 1 + short]
            later = itertools.product(allowed["stagger"], prefetches, allowed["streaming"])
            for stagger, prefetch, streaming in later:
                tiling = replace(plain, stagger=stagger, prefetch=prefetch, streaming=streaming)
                if tiling.buildable and tiling.suits(work) and _worth_trying(tiling, work, allowed):
                    yield tiling


def _worth_trying(tiling: Tiling, work: TilePass, allowed: Allowed) -> bool:
    """Unless the schedule insists, a streaming tile is narrow, prefetches and shares no loads."""
    if not tiling.streaming or 0 not in allowed["streaming"]:
        return True
    sharing = tiling.cluster_n > 1 and not tiling.spans(work)
    return tiling.tile_n <= 128 and not sharing and bool(tiling.prefetch or work.group_sizes)


def _depths(layout: Layout, schedule: ir.Schedule, stages: Sequence[int]) -> list[Layout]:
    """`layout` with the most stages that are of use, if it is legal with any."""
    if layout.registers > _most_registers(layout):
        return []
    tiling = layout.tiling
    legal = (
        deeper
        for count in sorted(stages, reverse=True)
        if count * layout.stage_bytes <= layout.room
        and count > 2 * tiling.streaming  # Two are filled while a third is held.
        and (deeper := _fit(replace(layout, tiling=replace(tiling, stages=count)), schedule))
    )
    if not (deepest := next(legal, None)):
        return []
    if layout.holding.transposed:  # Its stages are large, and fewer can even out memory's service.
        fewer = 9 if tiling.streaming else 4
        return [deepest, *(other for other in legal if other.tiling.stages == fewer)]
    # A stage is worth less than the room to store outputs without waiting.
    return [(next(legal, None) if _cramped(deepest) else None) or deepest]


def _most_registers(layout: Layout) -> int:
    """Finding a tile's matrix or job takes some, while fast sums are all in flight."""
    work, tiling = layout.work, layout.tiling
    if not layout.wgmma or work.promoted:
        return _REGISTERS[layout.wgmma]
    return _REGISTERS[True] - 16 * (work.stacked * (1 + tiling.stagger) + tiling.split_last)


def _cramped(layout: Layout) -> bool:
    tiling = layout.tiling
    output_bytes = tiling.tile_m * tiling.tile_n * sum(t.dtype.size for t in layout.staged_outputs)
    return tiling.stages > 4 and 2 * layout.staging_bytes < output_bytes * (1 + tiling.pingpong)


def _fit(layout: Layout, schedule: ir.Schedule) -> Layout | None:
    """`layout`, or else with the least staging, if it fits and meets the schedule's rules."""
    for option in (layout, replace(layout, room=0)):
        if option.smem <= layout.room and _meets(option, schedule, layout.room):
            return option
    return None


def _meets(layout: AnyLayout, schedule: ir.Schedule, smem_limit: int) -> bool:
    values = PLAIN | vars(layout.tiling) | {"waves": layout.tiling.waves}
    values |= {"smem": layout.smem, "smem_limit": smem_limit}
    return all(evaluate(constraint.condition, values) for constraint in schedule.constraints)
