"""Uses of another column of a value that needs a product or a reduction.

A kernel holds such a value in registers, so the other column must lie in the same aligned block.
"""

from collections.abc import Mapping

import numpy as np

from opforge.dsl import ir, nodes
from opforge.dsl.diagnostics import Problem
from opforge.dsl.subscripts import WIDEST, Mover, Shapes, is_own, pattern, values_of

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
    slope, period = pattern(column)
    if slope == 1 and WIDEST % period == 0:
        n = np.arange(WIDEST)
        found = sorted(set((values_of(column, {"n": n}, {}, {}) ^ n).tolist()))
        if found[0] >= 0 and found[-1] < WIDEST and len({*found} - {0}) <= most:
            return found
    cause = f"a neighbour is a fixed partner of its column, in an aligned block of up to {WIDEST}"
    raise Problem(column.loc, cause, _FORM)
