"""The matrices that an epilogue reads, which wait in spare registers during the products.

Those are inputs of the output's shape, and lookups that repeat along n, as
`cosine[place[m], n % 128]` does. The epilogue would else load them one element at a time.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from opforge.dsl import ir, nodes
from opforge.dsl.subscripts import pattern, values_of
from opforge.lowering.rows import row_of
from opforge.lowering.spelling import Spelling, c_extent
from opforge.lowering.staging import Element

_GROUP = 32  # Columns. The four lanes of a row each load eight of them.


@dataclass(frozen=True)
class Held:
    """So many `columns` of each row: the tile's own, or those from the `first` of a `lookup`."""

    name: str
    tensor: ir.Tensor
    columns: int
    lookup: Element | None = None
    first: int = 0

    @property
    def groups(self) -> int:
        return -(-self.columns // _GROUP)

    @property
    def registers(self) -> int:
        """For each slab."""
        return 4 * self.groups * self.tensor.dtype.size

    def row(self, op: ir.TensorOp, spelling: Spelling) -> tuple[str, str, str]:
        """In C++: the row for an `m`, the address of that `row`, and how much of it there is."""
        height, width = map(c_extent, self.tensor.indices)
        row, first = "m", "corner.n"
        if self.lookup:
            row, first = spelling.expression(row_of(op, self.lookup.at[0])), str(self.first)
        inside = f"of_min({width} - {first}, {self.columns})"
        address = spelling.address(self.tensor, given=("row", first))
        return row, address, f"m < corner.end && row < of_u64({height}) ? {inside} : 0"

    def value(self, spelling: Spelling) -> str:
        """For element `i`."""
        run = f"i / 4 % {self.columns // 8}"
        return f"of_element({spelling[self.name]}held[i / 2 % 2][{run} / 4], {run} % 4 * 2 + i % 2)"


def inputs(tensors: Iterable[ir.Tensor], tile_n: int) -> Iterator[Held]:
    return (Held(tensor.name, tensor, tile_n) for tensor in tensors if _is_wide(tensor))


def looked_up(equations: Iterable[ir.Equation]) -> tuple[Element, ...]:
    parts = (node for equation in equations for node in ir.walk(_branched(equation.expr)))
    return tuple(dict.fromkeys(node for node in parts if isinstance(node, Element)))


def lookups(uses: Iterable[Element], tile_n: int) -> Iterator[Held]:
    for number, use in enumerate(uses):
        if len(use.at) != 2 or not _is_wide(use.tensor):
            continue
        slope, period = pattern(use.at[1])
        if (
            slope != 0
            or period % 8
            or tile_n % period
            or any(i.name == "n" for i in use.at[0].varies)
        ):
            continue
        n = np.arange(period)
        first, *others = np.unique(values_of(use.at[1], {"n": n}, {}, {}) - n).tolist()
        if not others and 0 <= first < 2**30:
            yield Held(f"{use.tensor.name}.{number}", use.tensor, period, use, first)


def fitting(wanted: Iterable[Held], registers: int) -> Iterator[Held]:
    for each in wanted:
        if each.registers <= registers:
            registers -= each.registers
            yield each


def named(expr: ir.Expr, held: tuple[Held, ...]) -> ir.Expr:
    """With the names of the lookups that are held in their places."""
    names = {each.lookup: each.name for each in held if each.lookup}

    def visit(part: ir.Expr) -> ir.Expr:
        if isinstance(part, Element) and part in names:
            return ir.Ref(part.kind, part.varies, part.loc, names[part])
        return nodes.mapped(part, visit)

    return visit(_branched(expr)) if names else expr


def _branched(expr: ir.Expr) -> ir.Expr:
    """A lookup in a branch has a guard in its column, which hides the period. This moves it out."""
    if not isinstance(expr, Element):
        return nodes.mapped(expr, _branched)
    match expr.at:
        case row, ir.Call(function="if", args=(guard, column, ir.Const() as otherwise)):
            taken, other = (replace(expr, at=(row, at)) for at in (column, otherwise))
            return nodes.call("if", expr.loc, guard, _branched(taken), other)
    return expr


def _is_wide(tensor: ir.Tensor) -> bool:
    """Whether two elements are whole registers."""
    return tensor.dtype.size in (2, 4) and not tensor.dtype.is_integer
