"""Uses of another column of a value that needs a product or a reduction.

A kernel holds such a value in registers, so the other column must lie in the same aligned block.
"""

import math
from collections.abc import Mapping
from fractions import Fraction

import numpy as np

from opforge.dsl import ir, nodes
from opforge.dsl.diagnostics import Problem
from opforge.dsl.subscripts import Mover, Shapes, is_own, values_of

WIDEST = 128
_MOST_DISTANCES = 4
_FORM = "swap pairs with `n + 1 - 2 * (n % 2)`, or halves of 64 with `n + 32 - 64 * (n // 32 % 2)`"


def with_neighbours(
    equations: tuple[ir.Equation, ...], products: tuple[ir.Product, ...], shapes: Shapes
) -> tuple[ir.Equation, ...]:
    """Such a use is left only of a real that needs a product and no reduction."""
    names = {product.name for product in products}
    return _Neighbours(
        {**shapes, **dict.fromkeys(names, (ir.M, ir.N))}, equations, names
    ).equations()


class _Neighbours(Mover):
    def __init__(
        self, shapes: Shapes, equations: tuple[ir.Equation, ...], products: set[str]
    ) -> None:
        super().__init__(shapes, equations)
        self._multiplied = set(products)
        for equation in equations:
            if ir.names_in(equation.expr) & self._multiplied:
                self._multiplied.add(equation.name)

    def stays(self, ref: ir.Ref) -> bool:
        return ref.kind == "real" and ref.name in self._multiplied - self.reduced

    def access(self, ref: ir.Ref, depth: int) -> ir.Expr:
        if ref.name not in self._multiplied and ref.name not in self.reduced:
            return super().access(ref, depth)
        indices, column = self.shapes[ref.name], ref.at[-1]
        if all(map(is_own, ref.at, indices)):
            return super().access(ref, depth)
        if indices[-1].name != "n" or not all(map(is_own, ref.at[:-1], indices)):
            cause = f"`{ref.name}` needs a product or a reduction, so only its own row is at hand"
            raise Problem(ref.loc, cause, "gather the inputs' rows instead")
        if (indices, ref.kind) == ((ir.M, ir.N), "real") and column.varies <= {ir.M}:
            here = nodes.call("==", ref.loc, nodes.position(ir.N, ref.loc), column)
            own = ir.Ref("real", frozenset(indices), ref.loc, ref.name)
            picked = nodes.call("if", ref.loc, here, own, nodes.const(0.0, ref.loc))
            return nodes.reduce("sum", "n", picked, None, ref.loc)
        if self.stays(ref):
            distances(column)
        return super().access(ref, depth)

    def moved(
        self, expr: ir.Expr, places: Mapping[str, tuple[int, ir.Expr]], depth: int
    ) -> ir.Expr:
        if isinstance(expr, ir.Reduce) and any(index.name == "n" for index in expr.varies):
            block, column = places["n"]
            first = nodes.call("*", column.loc, column, nodes.const(block, column.loc))
            width = 1 << max(distances(first, WIDEST)).bit_length()
            if any(index.name == "n" and index.block % width for index in expr.varies):
                cause = (
                    f"this column lies outside the block of the reduction on line {expr.loc.line}"
                )
                raise Problem(column.loc, cause, "reduce over wider blocks")
            return expr
        return super().moved(expr, places, depth)


def distances(column: ir.Expr, most: int = _MOST_DISTANCES) -> list[int]:
    """The values of `column` xor n, which tell a kernel where that column lies."""
    slope, period = _pattern(column)
    if slope == 1 and WIDEST % period == 0:
        n = np.arange(WIDEST)
        found = sorted(set((values_of(column, {"n": n}, {}, {}) ^ n).tolist()))
        if found[0] >= 0 and found[-1] < WIDEST and len(found) <= most:
            return found
    cause = f"a neighbour is a fixed partner of its column, in an aligned block of up to {WIDEST}"
    raise Problem(column.loc, cause, _FORM)


def _pattern(expr: ir.Expr) -> tuple[Fraction | None, int]:
    """A slope and a period, such that it rises by their product over each period; or no slope."""
    if isinstance(expr, ir.Const):
        return Fraction(0), 1
    if isinstance(expr, ir.Position) and expr.name == "n":
        return Fraction(1, expr.index.block), expr.index.block
    if not isinstance(expr, ir.Call):
        return None, 1
    found = [_pattern(arg) for arg in expr.args]
    slopes, period = [x for x, _ in found if x is not None], math.lcm(*(x for _, x in found))
    if len(slopes) < len(found):
        return None, 1
    match expr.function, expr.args:
        case "+", _:
            return slopes[0] + slopes[1], period
        case "-", _:
            return slopes[0] - slopes[1], period
        case "negate", _:
            return -slopes[0], period
        case ("*", (ir.Const(value=int(by)), _)) | ("*", (_, ir.Const(value=int(by)))):
            return (slopes[0] + slopes[1]) * by, period
        case "//" | "%", (_, ir.Const(value=int(by))):
            slope = slopes[0] / by
            return slope * (expr.function == "//"), period * (slope * period).denominator
        case "if", _ if not slopes[0] and slopes[1] == slopes[2]:
            return slopes[1], period
    return None if any(slopes) else Fraction(0), period
