"""An op's rules as a Python function of single numbers. A training loop checks them each step."""

import weakref
from array import array
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from opforge.dsl import ir
from opforge.dsl.builtins import meaning

# These mean the same on Python's reals as on NumPy's, which are far slower one at a time.
_OPERATORS = ("and", "or", "==", "!=", "<", "<=", ">", ">=", "+", "-", "*")
_EXTREMES = ("min", "max")  # And these, if no value is NaN.
_KNOWN: dict[int, Callable[..., Any]] = {}  # By an op's id, since hashing one walks all of it.


def verdicts(op: ir.Op, values: Mapping[str, float]) -> list[bool]:
    """Whether each rule holds in f32. A parameter with no value has its default, or else is NaN."""
    if (function := _KNOWN.get(id(op))) is None:
        calls: list[ir.Call] = []
        scope: dict[str, Any] = {"general": _general, "calls": calls, "array": array}
        scope |= {"inf": np.inf, "nan": np.nan}
        read = {name for rule in op.constraints for name in rule.names}
        defaults = {
            p.name: np.nan if p.default is None else p.default for p in op.params if p.name in read
        }
        given = ", ".join(f"values.get({name!r}, {x})" for name, x in defaults.items())
        rules = ", ".join(_python(rule.condition, calls) for rule in op.constraints)
        names = ", ".join(f"{name}_" for name in defaults)
        text = f"def judge(values):\n [{names}] = array('f', [{given}])\n return [{rules}]"
        exec(text, scope)
        function = _KNOWN[id(op)] = scope.pop("judge")
        weakref.finalize(op, _KNOWN.pop, id(op), None)
    found: list[bool] = function(values)
    return found


def _python(expr: ir.Expr, calls: list[ir.Call]) -> str:
    """Adds to `calls` those that are left to NumPy."""
    if isinstance(expr, ir.Const):
        return repr(float(np.float32(expr.value)) if expr.kind == "real" else expr.value)
    if isinstance(expr, ir.Ref):
        return f"{expr.name}_"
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
