"""A rule as a Python function of single numbers. A training loop checks some at every step."""

import operator
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from opforge.dsl import ir
from opforge.dsl.builtins import BUILTINS

Scalar = Callable[[Mapping[str, Any]], Any]

# Those that mean the same on Python's reals as on NumPy's, which are far slower one at a time.
_PLAIN: dict[str, Callable[[Any, Any], Any]] = {
    **{"and": operator.and_, "or": operator.or_, "==": operator.eq, "!=": operator.ne},
    **{"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge},
    **{"+": operator.add, "-": operator.sub, "*": operator.mul},
    "min": lambda x, y: x if x < y or x != x else y,
    "max": lambda x, y: x if x > y or x != x else y,
}
_KNOWN: dict[int, Scalar] = {}  # By a rule's id, since hashing one walks all of it.


def holds(rule: ir.Constraint, values: Mapping[str, float]) -> bool:
    if (function := _KNOWN.get(id(rule))) is None:
        function = _KNOWN[id(rule)] = _compiled(rule.condition)
        weakref.finalize(rule, _KNOWN.pop, id(rule), None)
    return bool(function(values))


def _compiled(expr: ir.Expr) -> Scalar:
    if isinstance(expr, ir.Const):
        value = float(np.float32(expr.value)) if expr.kind == "real" else expr.value
        return lambda _: value
    if isinstance(expr, ir.Ref):
        return operator.itemgetter(expr.name)
    assert isinstance(expr, ir.Call), "a rule has no reduction"
    parts, general = [*map(_compiled, expr.args)], BUILTINS[expr.function].numpy
    if (plain := _PLAIN.get(expr.function)) and expr.kind != "int":
        left, right = parts
        return lambda values: plain(left(values), right(values))

    def call(values: Mapping[str, Any]) -> Any:
        with np.errstate(all="ignore"):
            return general(*[np.asarray(part(values)) for part in parts]).item()

    return call
