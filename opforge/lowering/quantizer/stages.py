"""Splits a quantizer's equations into stages: one for each reduction, then one for the outputs."""

from dataclasses import dataclass, replace

from opforge.dsl import ir, regions
from opforge.lowering.quantizer.magnitude import quickened
from opforge.lowering.staging import reduces, staged


@dataclass(frozen=True)
class Stage:
    """What is loaded and computed once for the region, and then for each of its elements.

    The body of `reduction` is its term, over the whole region.
    """

    region_reads: tuple[ir.Tensor, ...]
    region_equations: tuple[ir.Equation, ...]
    reads: tuple[ir.Tensor, ...]
    equations: tuple[ir.Equation, ...]
    reduction: ir.Equation | None


def stages(op: ir.TensorOp) -> tuple[Stage, ...]:
    extent = {index.name: index.block for index in regions.held_region(op.equations)}

    def uniform(indices: frozenset[ir.Index] | tuple[ir.Index, ...]) -> bool:
        return all(i.name in extent and i.block % extent[i.name] == 0 for i in indices)

    values, named = {equation.name: equation.expr for equation in op.equations}, staged(op)
    equations = [equation for equation in named if not reduces(equation)]
    reductions = [
        replace(e, expr=replace(e.expr, body=quickened(e.expr.body, values)))
        for e in named
        if isinstance(e.expr, ir.Reduce)
    ]
    found, known = [], set[str]()
    for reduction in (*reductions, None):
        roots = ir.names_in(reduction.expr) if reduction else {t.name for t in op.outputs}
        used = ir.needed(tuple(e for e in equations if e.name not in known), roots)
        names = (roots | ir.names_in(*(equation.expr for equation in used))) - known
        reads = [tensor for tensor in op.inputs if tensor.name in names]
        stage = Stage(
            tuple(t for t in reads if uniform(t.indices)),
            tuple(e for e in used if uniform(e.expr.varies)),
            tuple(t for t in reads if not uniform(t.indices)),
            tuple(e for e in used if not uniform(e.expr.varies)),
            reduction,
        )
        known |= {value.name for value in stage.region_reads + stage.region_equations}
        found.append(stage)
    return tuple(found)


def ranks(op: ir.TensorOp) -> bool:
    """Whether some total is a pair, of 8 bytes."""
    return any(node.kind == "int" for e in op.equations for node in regions.reductions(e.expr))
