"""Checks an `optimizer` block."""

from dataclasses import replace

from opforge.dsl import checked, ir, syntax
from opforge.dsl.blocks import Body
from opforge.dsl.diagnostics import Problem
from opforge.dsl.expressions import Context, kind_of
from opforge.dsl.ir import D, Equation, Expr
from opforge.dsl.reductions import REDUCTIONS
from opforge.dsl.scopes import Symbol
from opforge.dsl.update_inputs import update_inputs

BUILT_IN_INPUTS = ("w", "g", "step", "dy", "sample_weight", "bag_len")
_FROM_THE_ROW = "state that starts from the row"
_PER_ROW = "per-row state that does not start from `w`"


def check_optimizer(body: Body) -> checked.Optimizer | None:
    if not body.within_limits():
        return None
    symbols = body.scope.symbols
    body.scope.built_in, body.scope.row_blocks = update_inputs(body.block.loc), True
    symbols["w"] = Symbol("row", "real", (D,))
    symbols["g"] = Symbol("gradient", "real", (D,))
    symbols["step"] = Symbol("step count", "int")
    params, axes = body.params(BUILT_IN_INPUTS), body.axes()
    types = [_declare_state(body, state) for state in body.all(syntax.State)]
    for aggregate in body.all(syntax.Global):
        body.declare(aggregate.name, aggregate.loc, Symbol("global", "real"))
    targets = {
        f"{name}'": replace(symbol, noun="next value")
        for name, symbol in symbols.items()
        if symbol.noun in ("row", "state")
    }
    equations = body.equations(targets, "declare it with `state`, or drop the prime")
    if "w'" not in symbols and body.intact:
        cause = f"`{body.block.name}` never updates the row"
        body.report.add(body.block.loc, cause, "add `w'[d] = ...`")
    declared = zip(body.all(syntax.State), types, strict=True)
    states = [_state(body, state, use, equations) for state, use in declared]
    for state in filter(None, states):
        if state.initial and reads_the_row(state.initial, equations):  # Only an update sees it.
            symbols[state.name] = replace(symbols[state.name], noun=_FROM_THE_ROW)
    aggregates = [_aggregate(body, node, equations) for node in body.all(syntax.Global)]
    read = _read(body, equations)
    interface, fast_math = body.interface(params, axes), body.fast_math()
    if not body.ok:
        return None
    kept = tuple(filter(None, states)), tuple(filter(None, aggregates))
    return checked.Optimizer(body.block.name, interface, *kept, equations, read, fast_math)


def _declare_state(body: Body, state: syntax.State) -> checked.TypeUse | None:
    use = body.type_use(state.dtype, lambda _: True, "", "")
    symbol = Symbol("state", None)
    with body.report.catching():
        symbol = Symbol("state", kind_of(use) if use else None, body.scope.indices(state.target))
    body.declare(state.target.text, state.loc, symbol)
    return use


def _state(
    body: Body, state: syntax.State, use: checked.TypeUse | None, equations: tuple[Equation, ...]
) -> checked.Storage | None:
    kind, initial = kind_of(use) if use else "real", None
    stochastic = body.switch(state.rounding, "stochastic", "nearest", default=kind == "real")
    if state.rounding and state.rounding.text != "nearest" and kind == "int":
        body.report.add(state.rounding.loc, "an integer state is not rounded", "remove `round`")
    symbol = body.scope.symbols.get(state.target.text)
    if symbol and symbol.noun == "state" and symbol.kind:
        first = syntax.Equation(
            state.loc, state.target, state.initial or syntax.Number(state.loc, 0)
        )
        with body.report.catching():
            initial = body.equation(first, symbol)
    if use is None or initial is None:
        body.fail()
        return None
    body.restrict(
        initial.expr,
        equations,
        lambda name: name == "w" or _is_per_row(body, name, "parameter"),
        "an initial value",
        "use only numbers, variants, parameters and `w[d]`",
        reductions=True,
    )
    name, block = state.target.text, max((index.block for index in initial.indices), default=1)
    return checked.Storage(
        name, use, bool(initial.indices), stochastic, initial.expr, state.loc, block
    )


def reads_the_row(expr: Expr, equations: tuple[Equation, ...]) -> bool:
    """Its weights, or through a reduction its length."""
    roots = (expr, *(equation.expr for equation in ir.needed(equations, ir.names_in(expr))))
    return any(node.varies or isinstance(node, ir.Reduce) for r in roots for node in ir.walk(r))


def _is_per_row(body: Body, name: str, *nouns: str) -> bool:
    symbol = body.scope.symbols.get(name)
    return symbol is not None and symbol.noun in nouns and not symbol.indices


def _aggregate(
    body: Body, node: syntax.Global, equations: tuple[Equation, ...]
) -> checked.Aggregate | None:
    with body.report.catching():
        if not isinstance(node.value, syntax.Reduction) or (
            node.value.op not in REDUCTIONS or REDUCTIONS[node.value.op].ranks
        ):
            cause = "a `global` is one sum, mean, max or min over the rows"
            raise Problem(node.value.loc, cause, "write `max(row: ...)`")
        value, period = body.value(node.value.body, "real"), body.value(node.period, "real")
        if value and period:
            body.restrict(
                value,
                equations,
                lambda name: _is_per_row(body, name, "parameter", "state"),
                "a `global`",
                f"use only parameters and {_PER_ROW}",
            )
            body.restrict(
                period,
                equations,
                lambda name: _is_per_row(body, name, "parameter"),
                "a period",
                "use only parameters",
            )
            return checked.Aggregate(node.name, node.value.op, value, period, node.loc)
    return None


def _read(body: Body, equations: tuple[Equation, ...]) -> Expr | None:
    if (read := body.one(syntax.Read)) is None:
        return None
    names = (node for node, _ in syntax.walk(read.value) if isinstance(node, syntax.Name))
    index = next((s.name for name in names for s in name.subscripts), "d")
    context = Context(body.scope, {"d": syntax.Subscript(read.loc, index, 1)})
    if value := body.value(read.value, "real", context):
        nouns = ("parameter", "state", "global", "step count")
        body.restrict(
            value,
            equations,
            lambda name: name == "w" or _is_per_row(body, name, *nouns),
            "`read`",
            f"a lookup sees only `w[d]`, `step`, parameters, globals and {_PER_ROW}",
        )
    return value
