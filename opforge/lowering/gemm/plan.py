"""Chooses a GEMM's passes and tilings for a class of sizes."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property

from opforge.dsl import ir
from opforge.lowering.gemm import cost, mfma_cost
from opforge.lowering.gemm.choices import PLAIN, AnyLayout, legal_layouts
from opforge.lowering.gemm.layout import EDITION, Layout
from opforge.lowering.gemm.mfma import MfmaLayout
from opforge.lowering.gemm.passes import Passes, split
from opforge.lowering.gemm.sizes import TYPICAL, Sizes
from opforge.lowering.spelling import Spelling
from opforge.lowering.targets import Target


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
    edition: int = EDITION,
    schedules: Sequence[ir.Schedule] = (),
) -> Plan:
    """The plan that the cost model likes best.

    With `portable`, a wgmma target's tiles and stages are kept, and run on the mma.sync kernel.
    """
    passes, choices = legal_layouts(op, target, aligned, edition, schedules)
    layouts = [
        min(each, key=lambda layout: (portable and layout.spanning, cycles(layout, sizes, target)))
        for each in choices
    ]
    if portable and any(layout.spanning for layout in layouts):
        passes = split(op, None)  # It has no clusters.
    # Specs with equal equations share their candidates, but each must cite its own lines.
    layouts = [replace(x, work=work) for x, work in zip(layouts, passes.tiles, strict=True)]
    if portable:
        layouts = [
            replace(layout, tiling=replace(layout.tiling, **PLAIN), wgmma=False)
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
