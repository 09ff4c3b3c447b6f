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
Judge = Callable[[Mapping[str, float], Mapping[str, float]], list[int]]
# By an op's id, since hashing one walks all of it, and by the names that change.
_KNOWN: dict[tuple[Any, ...], Judge] = {}


def failing(op: ir.Op, values: Mapping[str, float], changed: Mapping[str, float]) -> list[int]:
    """The numbers of the rules that read something `changed`, and do not hold in f32.

    A parameter with no value has its default, or else is NaN.
    """
    if (judge := _KNOWN.get(key := (id(op), *changed))) is None:
        judge = _KNOWN[key] = _judge(op, {*changed})
        weakref.finalize(op, _KNOWN.pop, key, None)
    return judge(values, changed)


def _judge(op: ir.Op, changed: set[str]) -> Judge:
    calls: list[ir.Call] = []
    scope: dict[str, Any] = {"general": _general, "calls": calls, "array": array}
    scope |= {"inf": np.inf, "nan": np.nan}
    rules = {at: rule for at, rule in enumerate(op.constraints) if changed & {*rule.names}}
    read = [p for p in op.params if any(p.name in rule.names for rule in rules.values())]
    given = (
        f"changed[{p.name!r}]"
        if p.name in changed
        else f"values.get({p.name!r}, {np.nan if p.default is None else p.default})"
        for p in read
    )
    lines = [
        "def judge(values, changed):",
        f"[{', '.join(f'{p.name}_' for p in read)}] = array('f', [{', '.join(given)}])",
        "found = []",
        *(f"if not {_python(r.condition, calls)}: found.append({at})" for at, r in rules.items()),
        "return found",
    ]
    exec("\n ".join(lines), scope)
    judge: Judge = scope.pop("judge")
    return judge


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
