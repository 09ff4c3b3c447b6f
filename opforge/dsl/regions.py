"""Finds the regions of the matrix that a quantizer's reductions cover."""

import math
from collections.abc import Iterator

from opforge.dsl import ir
from opforge.dsl.diagnostics import Problem
from opforge.dsl.ir import Index, M, N

Region = tuple[Index, ...]

_INNER_BLOCKS = tuple(2**bits for bits in range(1, 9))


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
    return max(_regions(equations), key=lambda region: block_of(region) or math.inf, default=())


def inner_blocks(equations: tuple[ir.Equation, ...]) -> list[int]:
    """The widths of the blocks of a row that are reduced within that."""
    held = held_region(equations)
    return sorted({block_of(region) for region in _regions(equations) if region != held})


def _regions(equations: tuple[ir.Equation, ...]) -> list[Region]:
    return [flatten(node)[0] for equation in equations for node in reductions(equation.expr)]


def block_of(indices: Region) -> int:
    """The width, if these tell apart the blocks of each row, in either order; and else 0."""
    others = [index for index in indices if index != M]
    return others[0].block if M in indices and others else 0


def check_regions(equations: tuple[ir.Equation, ...], outputs: list[str]) -> None:
    found = [node for equation in equations for node in reductions(equation.expr)]
    for node in found:
        if N in flatten(node)[0]:
            cause = "a quantizer reduces along rows, or over blocks of both indices"
            raise Problem(node.loc, cause, "nest two of a kind, as in `max(m: max(n: ...))`")
    held = held_region(equations)
    wide = next((index.block for index in held if index.name == "n"), 0)
    for node in (node for node in found if flatten(node)[0] != held):
        if (width := block_of(flatten(node)[0])) not in _INNER_BLOCKS or wide % width:
            line = next(other.loc.line for other in found if flatten(other)[0] == held)
            cause = f"this covers other elements than the reduction on line {line}"
            fix = (
                "within it, reduce only over blocks of one row, whose width divides its own and "
                f"is a power of two up to {_INNER_BLOCKS[-1]}"
            )
            raise Problem(node.loc, cause, fix)
    shapes = [{M, N}, set(held)]
    for equation in equations:
        if equation.name in outputs and not (
            set(equation.indices) in shapes or block_of(equation.indices)
        ):
            cause = (
                "an output has a value for each element, block of a row, or result of a reduction"
            )
            raise Problem(equation.loc, cause, "give it the indices of one of these")
