"""The derivative of `coef` by the sample weight, which that weight's gradient needs."""

import math
from collections.abc import Callable

from opforge.dsl import ir, nodes
from opforge.dsl.builtins import exact_name

Term = ir.Expr | float

# For f(x): its derivative, from a builder of calls, x, and f(x).
_RULES: dict[str, Callable[[Callable[..., ir.Expr], ir.Expr, ir.Expr], Term]] = {
    "negate": lambda call, x, y: -1.0,
    "abs": lambda call, x, y: call("sign", x),
    "sqrt": lambda call, x, y: call("/", 0.5, y),
    "rsqrt": lambda call, x, y: call("/", call("*", -0.5, y), x),
    "cbrt": lambda call, x, y: call("/", 1 / 3, call("*", y, y)),
    "exp": lambda call, x, y: y,
    "exp2": lambda call, x, y: call("*", math.log(2), y),
    "expm1": lambda call, x, y: call("exp", x),
    "sin": lambda call, x, y: call("cos", x),
    "cos": lambda call, x, y: call("negate", call("sin", x)),
    "log": lambda call, x, y: call("/", 1.0, x),
    "log2": lambda call, x, y: call("/", 1 / math.log(2), x),
    "log1p": lambda call, x, y: call("/", 1.0, call("+", 1.0, x)),
    "tanh": lambda call, x, y: call("-", 1.0, call("*", y, y)),
    "erf": lambda call, x, y: call(
        "*", 2 / math.sqrt(math.pi), call("exp", call("negate", call("*", x, x)))
    ),
}
_FLAT = {"sign", "floor", "ceil", "round", "//", "real"}


def derivative(formula: ir.Formula, by: str) -> ir.Formula:
    tape = _Tape(by)
    for equation in formula.equations:
        tape.equations.append(equation)
        if (slope := tape.slope(equation.expr)) is not None:
            tape.slopes[equation.name] = tape.named(f"{equation.name} slope", slope)
    result = tape.slope(formula.result) or _expr(0.0, formula.result.loc)
    return ir.Formula(ir.needed(tuple(tape.equations), ir.names_in(result)), result)


def _expr(term: Term, loc: ir.Loc) -> ir.Expr:
    return ir.Const("real", frozenset(), loc, term) if isinstance(term, float) else term


class _Tape:
    def __init__(self, by: str) -> None:
        self.by = by
        self.equations: list[ir.Equation] = []
        self.slopes: dict[str, ir.Expr] = {}

    def named(self, name: str, expr: ir.Expr) -> ir.Expr:
        self.equations.append(ir.Equation(name, (), expr, expr.loc))
        return ir.Ref(expr.kind, expr.varies, expr.loc, name)

    def _held(self, values: dict[str, ir.Expr]) -> dict[str, ir.Expr]:
        """A name for each, so that it and its slope are computed once."""
        held = {}
        for key, value in values.items():
            slope, name = self.slope(value), f"argument {len(self.equations)}"
            held[key] = self.named(name, value)
            if slope is not None:
                self.slopes[name] = slope
        return held

    def slope(self, expr: ir.Expr) -> ir.Expr | None:
        """None stands for zero. Forward mode: a sum over the arguments that vary."""
        if isinstance(expr, ir.Ref):
            return _expr(1.0, expr.loc) if expr.name == self.by else self.slopes.get(expr.name)
        if not isinstance(expr, ir.Call) or expr.kind != "real" or expr.function in _FLAT:
            return None

        def call(function: str, *args: Term, kind: ir.Kind = "real") -> ir.Expr:
            operands = tuple(_expr(arg, expr.loc) for arg in args)
            return ir.Call(kind, frozenset(), expr.loc, function, operands)

        if isinstance(expr, ir.Extern):
            arguments = dict(zip(expr.callee.params, expr.args, strict=True))
            return self.slope(nodes.substituted(expr.callee.meaning, self._held(arguments)))
        if expr.function.startswith("cast "):  # As in PyTorch, a gradient passes through.
            return self.slope(expr.args[0])
        if expr.function == "clamp":
            return self.slope(call("min", call("max", *expr.args[:2]), expr.args[2]))
        slopes = [self.slope(arg) for arg in expr.args]
        if not any(slopes):
            return None
        if expr.function in ("if", "max", "min"):
            test = {"max": ">=", "min": "<="}.get(expr.function)
            condition = call(test, *expr.args, kind="bool") if test else expr.args[0]
            total = call("if", condition, slopes[-2] or 0.0, slopes[-1] or 0.0)
        else:
            pairs = zip(_partials(expr, call), slopes, strict=True)
            terms = [call("*", partial, slope) for partial, slope in pairs if slope]
            total = terms[0] if len(terms) == 1 else call("+", *terms)
        return self.named(f"slope {len(self.equations)}", total)


def _partials(y: ir.Call, call: Callable[..., ir.Expr]) -> tuple[Term, ...]:
    if exact_name(y) in _RULES:
        return (_RULES[exact_name(y)](call, y.args[0], y),)
    a, b = y.args
    radius = call("+", call("*", a, a), call("*", b, b))
    partials: dict[str, tuple[Term, Term]] = {
        "+": (1.0, 1.0),
        "-": (1.0, -1.0),
        "*": (b, a),
        "/": (call("/", 1.0, b), call("negate", call("/", y, b))),
        "atan2": (call("/", b, radius), call("/", call("negate", a), radius)),
        "%": (1.0, call("negate", call("//", a, b))),
        "^": (call("*", b, call("^", a, call("-", b, 1.0))), call("*", y, call("log", a))),
    }
    return partials[y.function]
