"""A bag's output as equations: whether that is a weighted sum, and its backward if not."""

from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache

from opforge.dsl import ir, limits, nodes
from opforge.dsl.derivative import Gradients, gradients
from opforge.dsl.diagnostics import Problem
from opforge.dsl.ir import D, Equation, Expr, Formula, J


def as_pooling(written: Formula) -> tuple[Formula, Formula | None]:
    """The op's `coef` and `pooling`."""
    loc = written.result.loc
    formula = written.changed(_without_means)
    if coef := _Factors(formula).coef():
        return coef, None
    over_bags = {
        node for node in formula.nodes() if isinstance(node, ir.Reduce) and node.index == "j"
    }
    if len(over_bags) > limits.BAG_REDUCTIONS:
        cause = f"this is over the limit of {limits.BAG_REDUCTIONS} reductions over a bag"
        raise Problem(loc, cause, "pool in several ops, or join sums into one")
    if "w" not in ir.inputs_of(formula):
        raise Problem(loc, "the output does not depend on the table", "use `w[j, d]`")
    return Formula((), nodes.const(1.0, loc)), formula


def _without_means(expr: Expr) -> Expr:
    expr = nodes.mapped(expr, _without_means)
    if not (isinstance(expr, ir.Reduce) and (expr.op, expr.index) == ("mean", "j")):
        return expr
    length = nodes.as_real(ir.Ref("int", nodes.NOWHERE, expr.loc, "bag_len"))
    return nodes.call("/", expr.loc, replace(expr, op="sum"), length)


def without_j(expr: Expr) -> Expr:
    """For code that has one lookup at a time."""
    if type(expr) is ir.Ref:
        return replace(expr, varies=expr.varies - {J})
    return nodes.mapped(expr, without_j)


class _Factors:
    """Finds the `coef` for which a formula is `sum(j: coef[j] * w[j, d])`."""

    def __init__(self, formula: Formula) -> None:
        self._formula, self._definitions = formula, {e.name: e.expr for e in formula.equations}
        self._unfit = {"w", ir.DIM}  # Names that a `coef` cannot read.
        for equation in formula.equations:
            if not self._fits(equation.expr):
                self._unfit.add(equation.name)

    def _fits(self, expr: Expr) -> bool:
        plain = not any(isinstance(node, ir.Reduce | ir.Position) for node in ir.walk(expr))
        return plain and self._unfit.isdisjoint(ir.names_in(expr))

    def coef(self) -> Formula | None:
        steps, expr, summed = list[tuple[str, Expr]](), self._formula.result, False
        while not (summed and type(expr) is ir.Ref and expr.name == "w"):
            match expr:
                case ir.Reduce(op="sum", index="j") if not summed:
                    expr, summed = expr.body, True
                case ir.Ref(name=name) if type(expr) is ir.Ref and name in self._definitions:
                    expr = self._definitions[name]
                case ir.Call(function="*", args=(factor, rest)) if self._fits(factor):
                    steps, expr = [("*", factor), *steps], rest
                case ir.Call(function="*" | "/" as how, args=(rest, factor)) if self._fits(factor):
                    steps, expr = [(how, factor), *steps], rest
                case _:
                    return None
        if len(steps) > limits.FACTORS:
            return None
        coef: Expr = (one := nodes.const(1.0, self._formula.result.loc))
        for sign, factor in steps:
            alone = coef is one and sign == "*"
            coef = factor if alone else nodes.call(sign, factor.loc, coef, factor)
        if type(coef) is ir.Ref:
            coef = self._definitions.get(coef.name, coef)
        needed = ir.needed(self._formula.equations, ir.names_in(coef))
        scalars = tuple(replace(equation, indices=()) for equation in needed)
        return Formula(scalars, coef).changed(_single)


def _single(expr: Expr) -> Expr:
    return (
        replace(expr, varies=nodes.NOWHERE) if type(expr) is ir.Ref else nodes.mapped(expr, _single)
    )


@lru_cache(64)
def _backward(pooling: Formula, taken: tuple[str, ...], _: tuple[ir.Loc, ...]) -> Gradients:
    dy = ir.Ref("real", frozenset({D}), pooling.result.loc, "dy")
    return gradients(pooling.equations, [(pooling.result, dy)], ("w", "sample_weight"), taken)


def backward(op: ir.Embedding) -> Gradients:
    """Of `w[j, d]` and `sample_weight[j]`, from `dy[d]`, after the op's `upstream`."""
    assert op.pooling
    aggregates = op.optimizer.aggregates if op.optimizer else ()
    taken = ("bag_len", "step", "dw", "dsample_weight", *(x.name for x in op.params + aggregates))
    return _backward(op.pooling, taken, tuple(node.loc for node in op.pooling.nodes()))


def check_rows_stay(op: ir.Embedding) -> None:
    """A backward reads rows again, and by then its step has computed the globals anew."""
    if op.pooling and op.optimizer and (read := op.optimizer.read):
        for name in sorted(ir.inputs_of(read) & {each.name for each in op.optimizer.aggregates}):
            cause = f"this pooling's backward reads rows again, and `read` uses the global `{name}`"
            raise Problem(read.result.loc, cause, "pool by a weighted sum, or read no global")


def backward_equations(op: ir.Embedding) -> tuple[Equation, ...]:
    """The same for people, ending in `dw` and, if there are sample weights, `dsample_weight`."""
    derived = backward(op)
    wanted: Mapping[str, tuple[ir.Index, ...]] = {"w": (J, D)} | (
        {"sample_weight": (J,)} if op.weighted else {}
    )
    last = [Equation(f"d{n}", at, derived.of[n], derived.of[n].loc) for n, at in wanted.items()]
    return ir.needed((*derived.equations, *last), [equation.name for equation in last])
