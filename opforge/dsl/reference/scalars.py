"""A rule as a Python function of single numbers. A training loop checks some at every step."""

import weakref
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from opforge.dsl import ir
from opforge.dsl.builtins import BUILTINS

# These mean the same on Python's reals as on NumPy's, which are far slower one at a time.
_OPERATORS = ("and", "or", "==", "!=", "<", "<=", ">", ">=", "+", "-", "*")
_EXTREMES = ("min", "max")  # And these, if no value is NaN.
_KNOWN: dict[int, Callable[..., Any]] = {}  # By a rule's id, since hashing one walks all of it.


def holds(rule: ir.Constraint, values: Mapping[str, float]) -> bool:
    """No value is NaN."""
    if (function := _KNOWN.get(id(rule))) is None:
        scope = {"general": _general, "inf": np.inf, "nan": np.nan}
        function = _KNOWN[id(rule)] = eval(f"lambda values: {_python(rule.condition)}", scope)
        weakref.finalize(rule, _KNOWN.pop, id(rule), None)
    return bool(function(values))


def _python(expr: ir.Expr) -> str:
    if isinstance(expr, ir.Const):
        return repr(float(np.float32(expr.value)) if expr.kind == "real" else expr.value)
    if isinstance(expr, ir.Ref):
        return f"values[{expr.name!r}]"
    assert isinstance(expr, ir.Call), "a rule has no reduction"
    parts = [*map(_python, expr.args)]
    if expr.function in _OPERATORS and expr.kind != "int":
        return f"({parts[0]} {expr.function} {parts[1]})"
    if all(node.function in _EXTREMES for node in ir.walk(expr) if isinstance(node, ir.Call)):
        return f"{expr.function}({', '.join(parts)})"
    return f"general({expr.function!r}, {', '.join(parts)})"


def _general(function: str, *values: Any) -> Any:
    with np.errstate(all="ignore"):
        return BUILTINS[function].numpy(*map(np.asarray, values)).item()
