"""Chooses a GEMM's passes and tilings for a class of sizes."""

import itertools
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from functools import cached_property, lru_cache

from opforge.dsl import ir
from opforge.dsl.knobs import KNOBS
from opforge.dsl.reference import evaluate
from opforge.errors import VariantError
from opforge.lowering.gemm import cost, mfma, mfma_cost
from opforge.lowering.gemm.mfma import MfmaLayout
from opforge.lowering.gemm.passes import Passes, TilePass, fusable_blocks, split
from opforge.lowering.gemm.sizes import TYPICAL, Sizes
from opforge.lowering.gemm.tiling import Layout, Tiling
from opforge.lowering.spelling import Spelling
from opforge.lowering.targets import Target

_HOPPER_KNOBS = {"cluster_m": 1, "cluster_n": 1, "split_k": 1, "pingpong": 0}
_REGISTERS = {True: 208, False: 128}  # For `Layout.registers`, with and without wgmma.

AnyLayout = Layout | MfmaLayout


@dataclass(frozen=True)
class Plan:
    """All that decides the source. Sizes are not part of it, so many share one plan."""

    op: ir.Gemm
    target: Target
    passes: Passes
    layouts: tuple[AnyLayout, ...]  # One for each tile pass.

    @cached_property
    def spelling(self) -> Spelling:
        values = [v.name for work in self.passes.tiles for v in work.products + work.equations]
        scratch = self.passes.scratch
        return Spelling(self.op, values + [tensor.name for tensor in scratch], scratch)

    def __str__(self) -> str:
        lines = []
        for layout in self.layouts:
            work = layout.work
            knobs = " ".join(f"{knob}={value}" for knob, value in asdict(layout.tiling).items())
            fused = ", ".join(_spell(equation) for equation in work.equations) or "nothing"
            lines += [
                f"{layout.instruction} kernel: {len(work.products)} "
                f"product(s), {'precise' if layout.precise else 'fast'} accumulation",
                f"  {knobs} smem={layout.smem}",
                f"  fuses {fused}",
                f"  writes {self._stored(work.writes)}",
            ]
        for sweep in self.passes.sweeps:
            job = f"reduces {_spell(sweep.reduction)}; " if sweep.reduction else ""
            lines.append(f"further kernel: {job}writes {self._stored(sweep.writes)}")
        return "\n".join(lines)

    def _stored(self, tensors: tuple[ir.Tensor, ...]) -> str:
        return ", ".join(
            _spell(t) + (" to f32 scratch" if t in self.passes.scratch else "") for t in tensors
        )


def _spell(value: ir.Tensor | ir.Equation) -> str:
    parts = [index.name + f" // {index.block}" * (index.block > 1) for index in value.indices]
    return f"{value.name}[{', '.join(parts)}]" if parts else value.name


def plan(
    op: ir.Gemm,
    target: Target,
    sizes: Sizes = TYPICAL,
    *,
    aligned: bool = True,
    portable: bool = False,
) -> Plan:
    """The plan that the cost model likes best.

    With `portable`, a wgmma target's tiles and stages are kept, and run on the mma.sync kernel.
    """
    passes, choices = legal_layouts(op, target, aligned)
    # Specs with equal equations share their candidates, but each must cite its own lines.
    layouts = [
        replace(min(each, key=lambda layout: cycles(layout, sizes, target)), work=work)
        for work, each in zip(passes.tiles, choices, strict=True)
    ]
    if portable:
        layouts = [
            replace(layout, tiling=replace(layout.tiling, **_HOPPER_KNOBS), wgmma=False)
            if isinstance(layout, Layout)
            else layout
            for layout in layouts
        ]
    return Plan(op, target, passes, tuple(layouts))


def cycles(layout: AnyLayout, sizes: Sizes, target: Target) -> float:
    if isinstance(layout, MfmaLayout):
        return mfma_cost.cycles(layout, sizes, target)
    return cost.cycles(layout, sizes, target.processors)


def aligned_rows(op: ir.Gemm, n: int) -> bool:
    """Whether each row of every [m, n] output is a multiple of 16 bytes."""
    sizes = [tensor.dtype.size for tensor in op.outputs if tensor.indices == (ir.M, ir.N)]
    return n * min(sizes, default=4) % 16 == 0


def legal_layouts(
    op: ir.Gemm, target: Target, aligned: bool
) -> tuple[Passes, list[tuple[AnyLayout, ...]]]:
    """The passes that fuse the most, and the choices for each tile pass."""
    if target.cdna and not target.mfma_k and op.products:
        raise VariantError(
            f"{target.name} cannot run the FP8 GEMM {op.name}: its matrix cores have no FP8 "
            "instructions, which came with gfx942"
        )
    for fused_block in (*fusable_blocks(op), None):
        passes = split(op, fused_block)
        choices = [candidates(work, op.schedule, target, aligned) for work in passes.tiles]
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
    work: TilePass, schedule: ir.Schedule, target: Target, aligned: bool
) -> tuple[AnyLayout, ...]:
    """The legal layouts that are worth a look."""
    if not target.mfma_k:
        return _cuda_candidates(work, schedule, target, aligned)
    for usual in (True, False):
        fitting = mfma.layouts(work, schedule, target, aligned, usual)
        if legal := tuple(x for x in fitting if _meets(x, schedule, target.smem_limit)):
            return legal
    return ()


def _cuda_candidates(
    work: TilePass, schedule: ir.Schedule, target: Target, aligned: bool
) -> tuple[Layout, ...]:
    """Every legal tiling, each with the most stages that are of use."""
    stages = sorted(dict(schedule.knobs).get("stages", KNOBS["gemm"]["stages"]), reverse=True)
    found = []
    for tiling in _tilings(work, schedule, target):
        layout = Layout(work, tiling, target.has_wgmma, aligned, target.smem_limit)
        if layout.registers > _most_registers(layout):
            continue
        legal = (
            deeper
            for count in stages
            if count * layout.stage_bytes <= target.smem_limit
            and (deeper := _fit(replace(layout, tiling=replace(tiling, stages=count)), schedule))
        )
        if deepest := next(legal, None):
            # A stage is worth less than the room to store outputs without waiting.
            roomier = next(legal, None) if _cramped(deepest) else None
            found.append(roomier or deepest)
    return tuple(found)


def _most_registers(layout: Layout) -> int:
    """Finding a tile's matrix takes some, while fast accumulation keeps all its sums in flight."""
    work = layout.work
    return _REGISTERS[layout.wgmma] - 16 * (layout.wgmma and work.stacked and not work.promoted)


def _cramped(layout: Layout) -> bool:
    tiling = layout.tiling
    output_bytes = tiling.tile_m * tiling.tile_n * sum(t.dtype.size for t in layout.staged_outputs)
    return tiling.stages > 4 and 2 * layout.staging_bytes < output_bytes * (1 + tiling.pingpong)


def _tilings(work: TilePass, schedule: ir.Schedule, target: Target) -> Iterator[Tiling]:
    allowed = KNOBS["gemm"] | dict(schedule.knobs)
    del allowed["stages"]
    waves = allowed.pop("waves")
    for values in itertools.product(*allowed.values()):
        knobs = dict(zip(allowed, values, strict=True))
        tiling = Tiling(**knobs)
        plain = target.has_wgmma or _HOPPER_KNOBS.items() <= knobs.items()
        whole = not work.fused_block or not (tiling.swapped or tiling.tile_n % work.fused_block)
        if tiling.buildable and plain and whole and tiling.waves in waves:
            yield tiling


def _fit(layout: Layout, schedule: ir.Schedule) -> Layout | None:
    """`layout`, or else with the least staging, if it fits and meets the schedule's rules."""
    for option in (layout, replace(layout, room=0)):
        if option.smem <= layout.room and _meets(option, schedule, layout.room):
            return option
    return None


def _meets(layout: AnyLayout, schedule: ir.Schedule, smem_limit: int) -> bool:
    values = _HOPPER_KNOBS | vars(layout.tiling) | {"waves": layout.tiling.waves}
    values |= {"smem": layout.smem, "smem_limit": smem_limit}
    return all(evaluate(constraint.condition, values) for constraint in schedule.constraints)
