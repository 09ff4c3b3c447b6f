"""How the values and tensors of a GEMM or a quantizer are written in C++."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from opforge.dsl import ir
from opforge.dsl.reductions import REDUCTIONS
from opforge.lowering.integers import over
from opforge.lowering.marks import mark
from opforge.lowering.printer import C_KINDS, Names, c_type, cite, expression
from opforge.lowering.program import stride_names
from opforge.lowering.records import Field
from opforge.lowering.staging import Element


@dataclass(frozen=True)
class Total:
    """A reduction in C++. `name` holds the total so far; `result`, if any, defines its value."""

    name: str
    type: str
    citation: str
    start: str
    join: str
    mean: bool
    term: str
    result: str


def c_extent(index: ir.Index) -> str:
    size = f"p.{index.name}"
    return f"of_ceil_div({size}, {index.block})" if index.block > 1 else size


def widened(tensor: ir.Tensor, element: str) -> str:
    return f"of_i64({element})" if tensor.dtype.is_integer else f"of_widen({element})"


class Spelling:
    """The C names of one op's values, and of its kernels' arguments."""

    def __init__(
        self, op: ir.TensorOp, values: Iterable[str], scratch: tuple[ir.Tensor, ...] = ()
    ) -> None:
        """`values` are named now, in order, so that no C name depends on what is printed first."""
        self._names, self._scratch = Names(), scratch
        self._params = {param.name for param in op.params}
        self._marks = {equation.name: mark(equation.loc) for equation in op.equations}
        for name in (*(t.name for t in op.inputs + op.outputs), *sorted(self._params), *values):
            self._names[name]

    def __getitem__(self, name: str) -> str:
        return self._names[name]

    def field(self, tensor: ir.Tensor) -> str:
        """Of a kernel's arguments. An output may also have an unrounded copy in scratch."""
        return self[tensor.name] + ("scratch" if tensor in self._scratch else "")

    def pointers(self, reads: Iterable[ir.Tensor], writes: Iterable[ir.Tensor]) -> list[Field]:
        """The arguments that `address` needs for these."""
        written = list(writes)
        read = [tensor for tensor in dict.fromkeys(reads) if tensor not in written]
        return [
            *(Field(f"const {c_type(t.dtype)}*", self.field(t)) for t in read),
            *(Field(f"{c_type(t.dtype)}*", self.field(t)) for t in written),
            *(Field("of_i64", x) for t in read + written for x in stride_names(t, self.field(t))),
        ]

    def row_stride(self, matrix: ir.Tensor) -> str:
        """Of an [m, n] tensor, as a name in both programs and a kernel's arguments."""
        return ("n", *stride_names(matrix, self.field(matrix)))[-1]

    def address(self, tensor: ir.Tensor, clamp: bool = False, given: Sequence[str] = ()) -> str:
        """Of the element at the C variables g, m, n and k, or at the `given` subscripts.

        `clamp` keeps m and n inside.
        """
        places = ["g"] * tensor.stacked
        for number, index in enumerate(tensor.indices):
            at = index.name
            if clamp and at != "k":
                at = f"of_min({at}, p.{at} - 1)"
            if index.block > 1:
                at = f"of_u32({at}) / {index.block}"
            places.append(given[number] if given else at)
        offset = places[0] if places else ""
        for at, index in zip(places[1:], tensor.axes[1:], strict=True):
            offset = f"of_i64({offset}) * {c_extent(index)} + {at}"
        if strides := stride_names(tensor, self.field(tensor)):
            terms = (f"of_i64({at}) * p.{x}" for at, x in zip(places, strides, strict=False))
            offset = " + ".join([*terms, places[-1]])
        return f"p.{self.field(tensor)}" + f" + ({offset})" * bool(offset)

    def element(self, use: Element) -> str:
        """It is 0 if a subscript is out of range."""
        names = ("row", "column")[: len(use.at)]
        value = widened(use.tensor, f"*({self.address(use.tensor, given=names)})")
        return self.if_inside(use, names, value, "0") if names else value

    def if_inside(self, use: Element, names: Sequence[str], value: str, otherwise: str) -> str:
        """`value` knows the first subscripts by these `names`."""
        pairs = zip(names, use.tensor.indices, strict=False)
        inside = " && ".join(f"{name} < of_u64({c_extent(index)})" for name, index in pairs)
        head = ", ".join(f"of_u64 {name}" for name in names)
        at = ", ".join(map(self._text, use.at[: len(names)]))
        return f"[&]({head}) {{ return {inside} ? {value} : {otherwise}; }}({at})"

    def expression(self, expr: ir.Expr) -> str:
        return self._text(expr) + mark(expr.loc)

    def _text(self, expr: ir.Expr) -> str:
        def leaf(node: ir.Ref | ir.Reduce) -> str:
            assert isinstance(node, ir.Ref), "each reduction has an equation of its own"
            if isinstance(node, Element):
                return self.element(node)
            if isinstance(node, ir.Position):
                return f"of_i64({over(node.name, node.index.block)})"
            return f"p.{self[node.name]}" if node.name in self._params else self[node.name]

        return expression(expr, leaf)

    def define(self, equations: Iterable[ir.Equation]) -> list[str]:
        return [
            line
            for e in equations
            for line in (
                cite(e.loc),
                mark(e.loc)
                + f"const {C_KINDS[e.expr.kind]} {self[e.name]} = {self.expression(e.expr)};",
            )
        ]

    def total(self, equation: ir.Equation) -> Total:
        expr, name = equation.expr, self[equation.name]
        assert isinstance(expr, ir.Reduce)
        reducer, term, result = REDUCTIONS[expr.op], self.expression(expr.body), ""
        start, join = (text + mark(equation.loc) for text in (reducer.start, reducer.join))
        if reducer.ranks:
            result = f"const of_i64 {name} = of_position_in({name}key);"
            name, term = f"{name}key", f"of_ranked({term}, {expr.index})"
        kind = "of_u64" if reducer.ranks else "float"
        return Total(name, kind, cite(equation.loc), start, join, reducer.averages, term, result)

    def load(self, tensor: ir.Tensor, source: str) -> str:
        return f"const {C_KINDS[tensor.kind]} {self[tensor.name]} = {widened(tensor, source)};"

    def store(self, tensor: ir.Tensor, only_if: str = "") -> str:
        origin = self._marks.get(tensor.name, "")
        if tensor.dtype.is_integer:
            rounded = f"of_round<{c_type(tensor.dtype)}, 1>(&{self[tensor.name]})"
            test = f"if ({only_if}) " * bool(only_if)
            return f"{test}of_store({self.address(tensor)}, {rounded});{origin}"
        call = f"of_put_if({only_if}, " if only_if else "of_put("
        return f"{call}{self.address(tensor)}, {self[tensor.name]});{origin}"
