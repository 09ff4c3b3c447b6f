"""A rule as a Python function of single numbers. A training loop checks some at every step."""

import weakref
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from opforge.dsl import ir
from opforge.dsl.builtins import meaning

# These mean the same on Python's reals as on NumPy's, which are far slower one at a time.
_OPERATORS = ("and", "or", "==", "!=", "<", "<=", ">", ">=", "+", "-", "*")
_EXTREMES = ("min", "max")  # And these, if no value is NaN.
_KNOWN: dict[int, Callable[..., Any]] = {}  # By a rule's id, since hashing one walks all of it.


def holds(rule: ir.Constraint, values: Mapping[str, float]) -> bool:
    """No value is NaN."""
    if (function := _KNOWN.get(id(rule))) is None:
        calls: list[ir.Call] = []
        scope = {"general": _general, "calls": calls, "inf": np.inf, "nan": np.nan}
        text = _python(rule.condition, calls)
        function = _KNOWN[id(rule)] = eval(f"lambda values: {text}", scope)
        weakref.finalize(rule, _KNOWN.pop, id(rule), None)
    return bool(function(values))


def _python(expr: ir.Expr, calls: list[ir.Call]) -> str:
    """Adds to `calls` those that are left to NumPy."""
    if isinstance(expr, ir.Const):
        return repr(float(np.float32(expr.value)) if expr.kind == "real" else expr.value)
    if isinstance(expr, ir.Ref):
        return f"values[{expr.name!r}]"
    assert isinstance(expr, ir.Call), "a rule has no reduction"
    parts = [_python(arg, calls) for arg in expr.args]
    if expr.function in _OPERATORS and expr.kind != "int":
        return f"({parts[0]} {expr.function} {parts[1]})"
    if all(node.function in _EXTREMES for node in ir.walk(expr) if isinstance(node, ir.Call)):
        return f"{expr.function}({', '.join(parts)})"
    calls.append(expr)
    return f"general(calls[{len(calls) - 1}], {', '.join(parts)})"


def _general(call: ir.Call, *values: Any) -> Any:
    with np.errstate(all="ignore"):
        return np.asarray(meaning(call)(*map(np.asarray, values))).item()
