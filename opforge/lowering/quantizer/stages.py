"""Splits a quantizer's equations into stages: one for each reduction, then one for the outputs."""

from dataclasses import dataclass, replace

from opforge.dsl import ir, regions
from opforge.lowering.quantizer.magnitude import quickened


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


def stages(op: ir.Quantizer) -> tuple[Stage, ...]:
    extent = {index.name: index.block for index in op.region}

    def uniform(indices: frozenset[ir.Index] | tuple[ir.Index, ...]) -> bool:
        return all(i.name in extent and i.block % extent[i.name] == 0 for i in indices)

    reductions, equations = _name_reductions(op)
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


def _name_reductions(op: ir.Quantizer) -> tuple[list[ir.Equation], list[ir.Equation]]:
    """The reductions in running order, and the equations with a name in place of each."""
    named: dict[ir.Reduce, ir.Equation] = {}
    values = {equation.name: equation.expr for equation in op.equations}

    def hoist(expr: ir.Expr, owner: ir.Equation) -> ir.Expr:
        if isinstance(expr, ir.Call):
            return replace(expr, args=tuple(hoist(arg, owner) for arg in expr.args))
        if not isinstance(expr, ir.Reduce):
            return expr
        if expr not in named:
            flat = replace(expr, body=quickened(hoist(regions.flatten(expr)[1], owner), values))
            name = f"{owner.name}.{expr.op}{len(named) or ''}"
            named[expr] = ir.Equation(name, op.region, flat, owner.loc)
        return ir.Ref("real", expr.varies, expr.loc, named[expr].name)

    equations = [replace(e, expr=hoist(e.expr, e)) for e in op.equations]
    return list(named.values()), equations
