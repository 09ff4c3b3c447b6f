"""The C++ statements that a spec's equations become in a GEMM's kernels."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from opforge.dsl import ir
from opforge.lowering.gemm.held import named
from opforge.lowering.gemm.layout import Layout
from opforge.lowering.gemm.partials import Join
from opforge.lowering.gemm.passes import N, Sweep
from opforge.lowering.precision import shortened
from opforge.lowering.printer import C_KINDS, Intrinsic
from opforge.lowering.spelling import Spelling, Total
from opforge.lowering.staging import Partner, reduces

_FAR = 16  # Columns that lie so far apart are stored in different chunks.


@dataclass(frozen=True)
class Reduction(Total):
    """`lines` define what `term` needs."""

    axis: str
    block: int | None
    step: int  # From one term to the next.
    lines: tuple[str, ...]


def _reduction(equation: ir.Equation, lines: list[str], spelling: Spelling) -> Reduction:
    expr = equation.expr
    assert isinstance(expr, ir.Reduce)
    total = vars(spelling.total(equation))
    step = expr.step if isinstance(expr, Join) else 1
    return Reduction(**total, axis=expr.index, block=expr.block, step=step, lines=tuple(lines))


def _used(equations: Iterable[ir.Equation], roots: Iterable[str]) -> set[str]:
    return set(roots) | ir.names_in(*(equation.expr for equation in equations))


def sweep_statements(sweep: Sweep, spelling: Spelling) -> tuple[Reduction | None, list[str]]:
    """The sweep's reduction, and what follows it for each cell."""

    def lines(equations: tuple[ir.Equation, ...], roots: Iterable[str]) -> list[str]:
        used = _used(equations, roots)
        loads = [
            spelling.load(t, f"*({spelling.address(t)})") for t in sweep.reads if t.name in used
        ]
        return loads + spelling.define(equations)

    after = lines(
        shortened(sweep.equations, sweep.writes), [tensor.name for tensor in sweep.writes]
    )
    after += [spelling.store(tensor) for tensor in sweep.writes]
    if not sweep.reduction:
        return None, after
    body = lines(sweep.body, ir.names_in(sweep.reduction.expr))
    return _reduction(sweep.reduction, body, spelling), after


@dataclass(frozen=True)
class Epilogue:
    """Loops over a thread's elements `i` of slab `s`, of which the last stores the outputs.

    Each of the `steps` before it is a reduction, or lines that keep a value for its partners.
    """

    functions: tuple[tuple[str, tuple[str, ...]], ...]  # Values of any `i`, and their lines.
    kept: tuple[tuple[str, str], ...]  # The type and name of values that outlive their loop.
    steps: tuple[Reduction | tuple[str, ...], ...]
    lines: tuple[str, ...]
    intrinsics: frozenset[str]  # That it calls.

    @property
    def reductions(self) -> list[Reduction]:
        return [step for step in self.steps if isinstance(step, Reduction)]


def epilogue(layout: Layout, spelling: Spelling) -> Epilogue:
    work, row = layout.work, layout.fragments.row
    fused = shortened(layout.equations, work.writes)
    if layout.held:
        fused = tuple(replace(e, expr=named(e.expr, layout.held)) for e in fused)
    again = _computed_again(fused)
    waiting = [e for e in fused if isinstance(e.expr, ir.Reduce | Partner) and e not in again]
    roots = [ir.names_in(e.expr) for e in waiting] + [{t.name for t in work.writes}]
    left = tuple(equation for equation in fused if equation not in (*waiting, *again))
    loops = []
    for names in roots:
        loops.append(ir.needed(left, names))
        left = tuple(equation for equation in left if equation not in loops[-1])
    uses = [_used(equations, names) for equations, names in zip(loops, roots, strict=True)]
    shared = ir.names_in(*(e.expr for e in waiting if isinstance(e.expr, Partner)))
    kinds = {tensor.name: C_KINDS[tensor.kind] for tensor in work.reads}

    def result(equation: ir.Equation) -> str:
        if not isinstance(equation.expr, Partner):
            return f"{spelling[equation.name]}of[{row}][i / SPAN]"
        (name,), place = ir.names_in(equation.expr), layout.partner(equation.expr.distance)
        assert place
        at = "i" + f" ^ {place[0]}" * bool(place[0])
        value = spelling[name] + (f"at({at})" if equation in again else f"kept[{at}]")
        return f"of_shuffle_xor({value}, {place[1]})" if place[1] else value

    def reading(used: set[str], known: Iterable[ir.Equation] = ()) -> list[str]:
        sources = {p.name: f"sums.{spelling[p.name]}[s][i]" for p in work.products}
        sources |= {t.name: layout.read(t, spelling) for t in work.reads}
        sources |= {each.name: each.value(spelling) for each in layout.held}
        sources |= {e.name: result(e) for e in known}
        return [
            f"const {kinds.get(name, 'float')} {spelling[name]} = {text};"
            for name, text in sources.items()
            if name in used
        ]

    functions = {}
    for equation, equations in again.items():
        (name,) = names = ir.names_in(equation.expr)
        lines = reading(_used(equations, names)) + spelling.define(equations)
        functions[spelling[name]] = tuple(lines)
    kept: list[ir.Equation] = []
    bodies = []
    for at, (equations, used) in enumerate(zip(loops, uses, strict=True)):
        lines = reading(used, (*waiting[:at], *again))
        lines += [
            f"const auto {spelling[e.name]} = {spelling[e.name]}kept[i];"
            for e in kept
            if e.name in used
        ]
        keep = [e for e in equations if any(e.name in later for later in (shared, *uses[at + 1 :]))]
        lines += spelling.define(equations)
        lines += [f"{spelling[e.name]}kept[i] = {spelling[e.name]};" for e in keep]
        kept += keep
        bodies.append(lines)
    stores = [_store(tensor, layout, spelling) for tensor in work.writes]
    return Epilogue(
        tuple(functions.items()),
        tuple((C_KINDS[equation.expr.kind], spelling[equation.name]) for equation in kept),
        tuple(
            _reduction(e, lines, spelling) if reduces(e) else tuple(lines)
            for e, lines, loop in zip(waiting, bodies, loops, strict=False)
            if loop or reduces(e)
        ),
        (*bodies[-1], *stores),
        frozenset(x.function for e in fused for x in ir.walk(e.expr) if isinstance(x, Intrinsic)),
    )


def _computed_again(
    equations: tuple[ir.Equation, ...],
) -> dict[ir.Equation, tuple[ir.Equation, ...]]:
    """Far partners that wait for nothing, and what they need. Keeping them would spill the sums."""
    far = (e for e in equations if isinstance(e.expr, Partner) and e.expr.distance >= _FAR)
    needs = {equation: ir.needed(equations, ir.names_in(equation.expr)) for equation in far}
    return {
        equation: needed
        for equation, needed in needs.items()
        if not any(isinstance(e.expr, ir.Reduce | Partner) for e in needed)
    }


def _store(tensor: ir.Tensor, layout: Layout, spelling: Spelling) -> str:
    if tensor in layout.staged_outputs:
        place = f"chunk.{spelling.field(tensor)}[i % {layout.fragments.chunk}]"
        return f"{place} = {spelling[tensor.name]};"
    width = tensor.indices[-1].block
    leads = (
        layout.fragments.leads_block if width == layout.work.fused_block else f"n % {width} == 0"
    )
    first = "" if N in tensor.indices else f" && {leads}"
    inside = f"m < corner.end && n < p.n{first}"
    if layout.predicated:
        return spelling.store(tensor, only_if=inside)
    return f"if ({inside}) {spelling.store(tensor)}"


def block_scale(product: ir.Product, layout: Layout, spelling: Spelling) -> tuple[list[str], str]:
    """Statements and the factor, for element `i` of slab `s`."""
    if product.block_scale is None:
        return [], ""
    lines = []
    for tensor in layout.work.scales:
        if tensor.name in ir.names_in(product.block_scale):
            row = layout.fragments.slab_row if layout.scale_counts(tensor)[0] > 1 else "0"
            name, column = spelling[tensor.name], layout.scale_column(tensor)
            lines.append(f"const float {name} = scales.{name}[{row}][{column}];")
    return lines, spelling.expression(product.block_scale)
