"""Evaluates expressions over arrays that broadcast to one grid."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from opforge.dsl import ir
from opforge.dsl.builtins import meaning
from opforge.errors import ArgumentError

Array: TypeAlias = NDArray[Any]

_NUMPY = {"real": np.float64, "int": np.int64, "bool": np.bool_}


@dataclass(frozen=True)
class Grid:
    """The index along each axis, and its size. A value per block is repeated over its block."""

    indices: tuple[str, ...] = ()
    shape: tuple[int, ...] = ()

    def value(self, expr: ir.Expr, env: Mapping[str, Any]) -> Array:
        with np.errstate(all="ignore"):
            return self._value(expr, env)

    def define(self, equations: Iterable[ir.Equation], env: Mapping[str, Any]) -> dict[str, Any]:
        """`env` with the value of each equation added."""
        values = dict(env)
        for equation in equations:
            values[equation.name] = self.value(equation.expr, values)
        return values

    def formula(self, formula: ir.Formula, env: Mapping[str, Any]) -> Array:
        """The result, over the whole grid."""
        result = self.value(formula.result, self.define(formula.equations, env))
        return np.broadcast_to(result, self.shape)

    def _value(self, expr: ir.Expr, env: Mapping[str, Any]) -> Array:
        if isinstance(expr, ir.Const):
            result: Any = np.float32(expr.value) if expr.kind == "real" else expr.value
        elif isinstance(expr, ir.Ref):
            result = env[expr.name]
        elif isinstance(expr, ir.Call):
            result = meaning(expr)(*[self._value(arg, env) for arg in expr.args])
        else:
            result = self._reduce(expr, self._value(expr.body, env))
        return np.asarray(result, _NUMPY[expr.kind])

    def _reduce(self, expr: ir.Reduce, body: Array) -> Array:
        axis = self.indices.index(expr.index)
        size = self.shape[axis]
        line = [size if other == axis else 1 for other in range(len(self.shape))]
        body = np.broadcast_to(body, np.broadcast_shapes(body.shape, line))
        if expr.block is None or size == 0:
            return reduce(expr.op, body, axis)
        blocks = np.split(body, range(expr.block, size, expr.block), axis)
        reduced = np.concatenate([reduce(expr.op, block, axis) for block in blocks], axis)
        return np.take(reduced, np.arange(size) // expr.block, axis)


def reduce(op: ir.Reduction, values: Array, axis: int) -> Array:
    """Keeps the axis. Over nothing, `max` is minus infinity and `min` is infinity."""
    if op == "max":
        return np.asarray(values.max(axis, keepdims=True, initial=-np.inf))
    if op == "min":
        return np.asarray(values.min(axis, keepdims=True, initial=np.inf))
    total = values.sum(axis, keepdims=True)
    return np.asarray(total / values.shape[axis] if op == "mean" else total)


def evaluate(expr: ir.Expr, env: Mapping[str, float | int | bool]) -> float | int | bool:
    """The value of an expression over single numbers, such as a schedule's constraint."""
    result: float | int | bool = Grid().value(expr, env).item()
    return result


def parameters(op: ir.Embedding | ir.TensorOp, given: Mapping[str, float]) -> dict[str, Any]:
    """The given values or the defaults, rounded to f32."""
    known = [param.name for param in op.params]
    if unknown := [name for name in given if name not in known]:
        has = ", ".join(known) or "none"
        raise ArgumentError(f"{op.name} has no parameter `{unknown[0]}`; it has {has}")
    values = {}
    for param in op.params:
        if (value := given.get(param.name, param.default)) is not None:
            values[param.name] = float(np.float32(value))
        elif param.used:
            raise ArgumentError(f"{op.name} needs the parameter `{param.name}`")
    return values
