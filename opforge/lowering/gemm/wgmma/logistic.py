"""Finds `a / (c + exp(x))`, which most gates hold, and which Hopper does in five instructions.

Its general exp and division take sixteen, mostly for extremes that a divisor above c cannot reach.
"""

from dataclasses import replace

from opforge.dsl import ir
from opforge.lowering.printer import Intrinsic

FUNCTION = "of_over_logistic"  # In instructions.j2.
_LEAST = 2.0**-100  # Beside such a c, an exp that is flushed to zero does not show.


def quickened(expr: ir.Expr) -> ir.Expr:
    if isinstance(expr, ir.Reduce):
        return replace(expr, body=quickened(expr.body))
    if not isinstance(expr, ir.Call):
        return expr
    args = tuple(map(quickened, expr.args))
    if expr.function == "/" and isinstance(below := args[1], ir.Call) and below.function == "+":
        match sorted(below.args, key=lambda arg: isinstance(arg, ir.Call)):
            case [ir.Const() as c, ir.Call(function="exp" | "fast exp", args=(x,))] if (
                _LEAST <= c.value <= 1
            ):
                return Intrinsic("real", expr.varies, expr.loc, FUNCTION, (args[0], c, x))
    return replace(expr, args=args)
