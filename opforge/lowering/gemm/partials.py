"""Rewrites a reduction over a whole row as one for each block of it, and a join of those.

Tiles then leave a partial for each block, in place of every term.
"""

from dataclasses import dataclass, replace

from opforge.dsl import ir, nodes
from opforge.dsl.builtins import exact_name
from opforge.dsl.dtypes import F32
from opforge.lowering.staging import cell


@dataclass(frozen=True)
class Join(ir.Reduce):
    """Over a row, with one term for each `step` of it. A mean is still over all its elements."""

    step: int = 1


def with_partials(
    equations: tuple[ir.Equation, ...], products: set[str], block: int
) -> tuple[ir.Equation, ...]:
    """`equations` are staged, and so is the result."""
    rewriter, on_tile = _Rewriter(block), set(products)
    for equation in equations:
        expr, uses_tile = equation.expr, ir.names_in(equation.expr) & on_tile
        if uses_tile and isinstance(expr, ir.Reduce) and (expr.index, expr.block) == ("n", None):
            rewriter.reduction(equation, expr)
        else:
            rewriter.equations[equation.name] = equation
            on_tile |= {equation.name} if uses_tile else set()
    return tuple(rewriter.equations.values())


class _Rewriter:
    def __init__(self, block: int) -> None:
        self.block = block
        self.equations: dict[str, ir.Equation] = {}
        self._named: dict[ir.Expr, ir.Ref] = {}

    def reduction(self, equation: ir.Equation, whole: ir.Reduce) -> None:
        self._name, self._loc, self._whole = equation.name, equation.loc, whole
        value: ir.Expr
        if whole.op == "argmax":
            value = self._argmax(whole.body)
        elif whole.op in ("sum", "mean") and (shifted := self._shifted(whole.body)):
            value = self._join(whole.op, self._rescaled(*shifted))
        else:
            own: ir.Reduction = "sum" if whole.op == "mean" else whole.op
            value = self._join(whole.op, self._partial("part", own, whole.body))
        self.equations[equation.name] = replace(equation, expr=value)

    def _argmax(self, term: ir.Expr) -> ir.Expr:
        """The best block, and then the first of its terms that is its maximum."""
        x, n = self._define("term", term), nodes.position(ir.N, self._loc)
        top = self._partial("top", "max", x)
        best = self._call("or", self._call("==", x, top), self._call("!=", x, x))
        offset = self._call("real", self._call("%", n, self.block))
        first = self._partial("first", "min", self._call("if", best, offset, float(self.block)))
        start = self._define("block", self._join("argmax", top))
        chosen = self._call("if", self._call("==", n, start), first, 0.0)
        within = self._define("offset", self._join("sum", chosen))
        return self._call("+", start, self._call("int", within))

    def _shifted(self, term: ir.Expr) -> tuple[str, ir.Expr, ir.Expr] | None:
        """The function, x and c of `exp(x - c)`, where c is one for a row and waits for a total."""
        match self._meaning(term):
            case ir.Call(args=(power,)) as call if exact_name(call) in ("exp", "exp2"):
                match self._meaning(power):
                    case ir.Call(function="-", args=(x, c)) if c.varies <= {ir.M}:
                        before = ir.needed(tuple(self.equations.values()), ir.names_in(c))
                        waits = any(isinstance(each.expr, ir.Reduce) for each in before)
                        return (call.function, x, c) if waits else None
        return None

    def _rescaled(self, exp: str, x: ir.Expr, c: ir.Expr) -> ir.Expr:
        """A block is shifted by its own maximum, so its sum need not wait for the row's."""
        top = self._partial("top", "max", x)
        shift = self._call("max", top, -F32.largest)  # All of a masked block may be -inf.
        part = self._partial("part", "sum", self._call(exp, self._call("-", x, shift)))
        return self._call("*", part, self._call(exp, self._call("-", top, c)))

    def _meaning(self, expr: ir.Expr) -> ir.Expr:
        named = self.equations.get(expr.name) if type(expr) is ir.Ref else None
        return named.expr if named else expr

    def _partial(self, role: str, op: ir.Reduction, term: ir.Expr) -> ir.Expr:
        return self._define(role, nodes.reduce(op, "n", term, self.block, self._loc))

    def _join(self, op: ir.Reduction, term: ir.Expr) -> Join:
        kind: ir.Kind = "int" if op == "argmax" else "real"
        return Join(kind, self._whole.varies, self._loc, op, "n", term, step=self.block)

    def _define(self, role: str, expr: ir.Expr) -> ir.Expr:
        if not isinstance(expr, ir.Ref) and expr not in self._named:
            name = f"{self._name}.{role}"
            self.equations[name] = ir.Equation(name, cell(expr.varies), expr, self._loc)
            self._named[expr] = ir.Ref(expr.kind, expr.varies, self._loc, name)
        return self._named.get(expr, expr)

    def _call(self, function: str, *args: ir.Expr | float) -> ir.Expr:
        given = (nodes.const(x, self._loc) if isinstance(x, int | float) else x for x in args)
        return nodes.call(function, self._loc, *given)
