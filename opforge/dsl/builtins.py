"""Operators and built-in functions: the typing, NumPy meaning and C spelling of each."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from opforge.dsl import ir
from opforge.dsl.dtypes import DTYPES, DType

# real: reals to a real.  number: all ints to an int, else reals to a real.
# compare: all ints or all reals to a bool.  logic: bools to a bool.
# select: a bool, then two values of one kind.  convert: an int to a real, or a real to an int.
Typing = Literal["real", "number", "compare", "logic", "select", "convert"]


@dataclass(frozen=True)
class Builtin:
    name: str
    arity: int
    typing: Typing
    numpy: Callable[..., Any]
    c: str  # A function of the prelude, or, with a precedence, an operator.
    precedence: int | None = None
    approximate: bool = False  # Whether `c` may be off by FAST_ERROR.


# The most under `math fast`, as a share of the value or of 1, if that is more.
FAST_ERROR = 2.0**-10


def _floor_divide(a: Any, b: Any) -> Any:
    return np.floor_divide(a, b) if np.result_type(a, b).kind == "i" else np.floor(np.divide(a, b))


def _to_int(x: Any) -> Any:
    return np.clip(np.nan_to_num(np.asarray(x, np.float64)), -(2.0**62), 2.0**62).astype(np.int64)


def _cast(dtype: DType) -> Builtin:
    def rounded(x: Any) -> Any:
        return dtype.round(x).astype(np.float64)

    c_type = "float" if dtype.name == "f32" else f"of_{dtype}"
    return Builtin(f"cast {dtype}", 1, "real", rounded, f"of_cast<{c_type}>")


BUILTINS = {
    builtin.name: builtin
    for builtin in (
        Builtin("if", 3, "select", np.where, "?", 1),
        Builtin("or", 2, "logic", np.logical_or, "||", 2),
        Builtin("and", 2, "logic", np.logical_and, "&&", 3),
        Builtin("==", 2, "compare", np.equal, "==", 4),
        Builtin("!=", 2, "compare", np.not_equal, "!=", 4),
        Builtin("<", 2, "compare", np.less, "<", 4),
        Builtin("<=", 2, "compare", np.less_equal, "<=", 4),
        Builtin(">", 2, "compare", np.greater, ">", 4),
        Builtin(">=", 2, "compare", np.greater_equal, ">=", 4),
        Builtin("+", 2, "number", np.add, "+", 5),
        Builtin("-", 2, "number", np.subtract, "-", 5),
        Builtin("*", 2, "number", np.multiply, "*", 6),
        Builtin("/", 2, "real", np.divide, "/", 6),
        Builtin("negate", 1, "number", np.negative, "-", 7),
        Builtin("not", 1, "logic", np.logical_not, "!", 7),
        # On ints, `//` and `%` by zero give 0. On reals, `//` is a spec's `floor(a / b)`.
        Builtin("//", 2, "number", _floor_divide, "of_floor_div"),
        Builtin("%", 2, "number", np.mod, "of_mod"),
        Builtin("^", 2, "real", np.power, "powf"),
        Builtin("real", 1, "convert", lambda x: np.asarray(x, np.float64), "float"),
        Builtin("int", 1, "convert", _to_int, "of_to_int"),
        Builtin("abs", 1, "number", np.abs, "of_abs"),
        Builtin("sign", 1, "number", np.sign, "of_sign"),
        # NaN in gives NaN out.
        Builtin("max", 2, "number", np.maximum, "of_max"),
        Builtin("min", 2, "number", np.minimum, "of_min"),
        Builtin("clamp", 3, "number", np.clip, "of_clamp"),
        Builtin("floor", 1, "real", np.floor, "floorf"),
        Builtin("ceil", 1, "real", np.ceil, "ceilf"),
        Builtin("round", 1, "real", np.rint, "rintf"),
        Builtin("sqrt", 1, "real", np.sqrt, "sqrtf"),
        Builtin("rsqrt", 1, "real", lambda x: 1 / np.sqrt(x), "rsqrtf"),
        Builtin("cbrt", 1, "real", np.cbrt, "cbrtf"),
        Builtin("exp", 1, "real", np.exp, "expf"),
        Builtin("exp2", 1, "real", np.exp2, "exp2f"),
        Builtin("expm1", 1, "real", np.expm1, "expm1f"),
        Builtin("log", 1, "real", np.log, "logf"),
        Builtin("log2", 1, "real", np.log2, "log2f"),
        Builtin("log1p", 1, "real", np.log1p, "log1pf"),
        Builtin("sin", 1, "real", np.sin, "sinf"),
        Builtin("cos", 1, "real", np.cos, "cosf"),
        Builtin("atan2", 2, "real", np.arctan2, "atan2f"),
        Builtin("tanh", 1, "real", np.tanh, "tanhf"),
        Builtin("erf", 1, "real", np.vectorize(math.erf, otypes=[np.float64]), "erff"),
        *(_cast(dtype) for dtype in DTYPES.values() if not dtype.is_integer),
    )
}
# What `math fast` puts in their places.
FAST = {
    name: f"fast {name}" for name in ("exp", "exp2", "log", "log2", "sin", "cos", "tanh", "erf")
}
BUILTINS |= {
    fast: replace(BUILTINS[name], name=fast, c=f"of_fast_{name}", approximate=True)
    for name, fast in FAST.items()
}


def exact_name(call: ir.Call) -> str:
    """Its function, whatever `math` says."""
    return call.function.removeprefix("fast ")


def approximates(exprs: Iterable[ir.Expr]) -> bool:
    calls = (node for expr in exprs for node in ir.walk(expr) if type(node) is ir.Call)
    return any(BUILTINS[call.function].approximate for call in calls)


def meaning(call: ir.Call) -> Callable[..., Any]:
    """What it does to the values of its arguments, in NumPy."""
    if not isinstance(call, ir.Extern):
        return BUILTINS[call.function].numpy
    fn = call.callee
    return lambda *args: _value(fn.meaning, dict(zip(fn.params, args, strict=True)))


def _value(expr: ir.Expr, arguments: Mapping[str, Any]) -> Any:
    if isinstance(expr, ir.Const):
        return np.float64(np.float32(expr.value)) if expr.kind == "real" else expr.value
    if isinstance(expr, ir.Ref):
        return arguments[expr.name]
    assert isinstance(expr, ir.Call), "a `fn` has no reduction"
    return meaning(expr)(*(np.asarray(_value(arg, arguments)) for arg in expr.args))
