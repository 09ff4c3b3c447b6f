"""Finds the region of the matrix that a quantizer's reductions cover."""

from collections.abc import Iterator

from opforge.dsl import ir
from opforge.dsl.diagnostics import Problem
from opforge.dsl.ir import Index, M, N

Region = tuple[Index, ...]


def flatten(reduction: ir.Reduce) -> tuple[Region, ir.Expr]:
    """Its region and its term. `max(m: max(n: x))` is one reduction, of `x`."""
    blocks: dict[str, int | None] = {"m": 1, "n": 1, reduction.index: reduction.block}
    term = reduction.body
    if isinstance(term, ir.Reduce) and term.op == reduction.op and term.index != reduction.index:
        blocks[term.index], term = term.block, term.body
    return tuple(Index(name, block) for name, block in blocks.items() if block), term


def reductions(expr: ir.Expr) -> Iterator[ir.Reduce]:
    """Each one after those that its term holds."""
    if isinstance(expr, ir.Call):
        for arg in expr.args:
            yield from reductions(arg)
    elif isinstance(expr, ir.Reduce):
        yield from reductions(flatten(expr)[1])
        yield expr


def held_region(equations: tuple[ir.Equation, ...]) -> Region:
    """The indices that tell apart what a quantizer holds at once. With none, it is the matrix."""
    found = (node for equation in equations for node in reductions(equation.expr))
    return next((flatten(node)[0] for node in found), ())


def check_regions(equations: tuple[ir.Equation, ...], outputs: list[str]) -> None:
    found = [node for equation in equations for node in reductions(equation.expr)]
    region = held_region(equations)
    for node in found:
        if N in (own := flatten(node)[0]):
            cause = "a quantizer reduces along rows, or over blocks of both indices"
            raise Problem(node.loc, cause, "nest two of a kind, as in `max(m: max(n: ...))`")
        if own != region:
            cause = f"this covers other elements than the reduction on line {found[0].loc.line}"
            raise Problem(node.loc, cause, "give each size of block a quantizer of its own")
    for equation in equations:
        if equation.name in outputs and set(equation.indices) not in ({M, N}, set(region)):
            cause = "an output has a value for each element, or for each result of a reduction"
            raise Problem(equation.loc, cause, "give it the indices of one of these")
