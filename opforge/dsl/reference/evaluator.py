"""Evaluates expressions over arrays that broadcast to one grid."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, TypeAlias, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from opforge.dsl import ir
from opforge.dsl.builtins import meaning
from opforge.dsl.dtypes import DType
from opforge.dsl.reductions import REDUCTIONS
from opforge.dsl.subscripts import Shapes, element, values_of
from opforge.errors import ArgumentError

Array: TypeAlias = NDArray[Any]
V = TypeVar("V")

_NUMPY = {"real": np.float64, "int": np.int64, "bool": np.bool_}


@dataclass(frozen=True)
class Stretch:
    """A stretch of k along which only the operands vary. `scales` lie over the grid."""

    start: int
    operands: Mapping[str, Array]
    scales: Mapping[str, Array]


@dataclass(frozen=True)
class Grid:
    """The index along each axis, and its size. A value per block is repeated over its block.

    A GEMM's k is no axis. Its `stretches` cover k, and `terms` are the equations that have it.
    """

    indices: tuple[str, ...] = ()
    shape: tuple[int, ...] = ()
    stretches: tuple[Stretch, ...] = ()
    terms: tuple[ir.Equation, ...] = ()
    origin: Mapping[str, int] = field(default_factory=dict)  # Where an index starts, if not at 0.
    # The inputs in their own shapes, and the indices of those, for computed subscripts.
    arrays: Mapping[str, Array] = field(default_factory=dict)
    shapes: Shapes = field(default_factory=dict)

    def subscripts(self, ref: ir.Ref) -> list[Array]:
        positions = {name: self.position(ir.Index(name)) for name in self.indices}
        return [values_of(each, positions, self.arrays, self.shapes) for each in ref.at]

    def across(self, values: Array, columns: Array) -> Array:
        """Each row's values in these columns."""
        rows = self.position(ir.M) - self.origin.get("m", 0)
        return np.asarray(element(np.broadcast_to(values, self.shape), [rows, columns]))

    def position(self, index: ir.Index) -> Array:
        first = self.origin.get(index.name, 0)
        if index.name not in self.indices:
            return np.asarray(first // index.block)
        along = np.ix_(*map(np.arange, self.shape))[self.indices.index(index.name)]
        return np.asarray((first + along) // index.block)

    def value(self, expr: ir.Expr, env: Mapping[str, Any]) -> Array:
        with np.errstate(all="ignore"):
            return Exact(self).value(expr, env)

    def define(self, equations: Iterable[ir.Equation], env: Mapping[str, Any]) -> dict[str, Any]:
        """`env` with the value of each equation added."""
        return Exact(self).define(equations, env)

    def formula(self, formula: ir.Formula, env: Mapping[str, Any]) -> Array:
        """The result, over the whole grid."""
        result = self.value(formula.result, self.define(formula.equations, env))
        return np.broadcast_to(result, self.shape)

    def reduced(self, op: ir.Reduction, over: ir.Reduce, body: Array) -> Array:
        """By `op`, over the elements that `over` covers."""
        axis = self.indices.index(over.index)
        size = self.shape[axis]
        line = [size if other == axis else 1 for other in range(len(self.shape))]
        body = np.broadcast_to(body, np.broadcast_shapes(body.shape, line))
        if over.block is None or size == 0:
            return reduce(op, body, axis)
        blocks = np.split(body, range(over.block, size, over.block), axis)
        first = over.block * REDUCTIONS[op].ranks  # A position counts from the start of the index.
        parts = [reduce(op, block, axis) + at * first for at, block in enumerate(blocks)]
        reduced = np.concatenate(parts, axis)
        return np.take(reduced, np.arange(size) // over.block, axis)


@dataclass(frozen=True)
class Sheet:
    """Equations with all that they read: a matrix of a call, or one formula for a table's rows.

    `results` are the equations that are kept, with the dtypes that hold them. `place` tells a
    call's sheets apart, and `numbers` are the positions along an index, if those are not 0, 1, ...
    """

    grid: Grid
    equations: tuple[ir.Equation, ...]
    inputs: Mapping[str, Any]
    results: Mapping[str, DType]
    place: str = ""
    numbers: Mapping[str, Array] = field(default_factory=dict)

    def values(self, more: Iterable[ir.Equation] = ()) -> dict[str, Any]:
        """Of the inputs and equations, and of those among `more` that read only what is known."""
        values = self.grid.define(self.equations, self.inputs)
        for equation in more:
            if equation.name not in values and ir.names_in(equation.expr) <= values.keys():
                values[equation.name] = self.grid.value(equation.expr, values)
        return values


class Interpreter(ABC, Generic[V]):
    """Walks equations as they are written. A subclass says what it knows of each value."""

    def __init__(self, grid: Grid) -> None:
        self.grid = grid

    def run(self, sheet: Sheet) -> dict[str, V]:
        with np.errstate(all="ignore"):
            inputs = {name: self.given(name, value) for name, value in sheet.inputs.items()}
        return self.define(sheet.equations, inputs)

    def define(self, equations: Iterable[ir.Equation], env: Mapping[str, V]) -> dict[str, V]:
        values = dict(env)
        with np.errstate(all="ignore"):
            for equation in equations:
                values[equation.name] = self.equation(equation, values)
        return values

    def equation(self, equation: ir.Equation, env: Mapping[str, V]) -> V:
        return self.value(equation.expr, env)

    def value(self, expr: ir.Expr, env: Mapping[str, V]) -> V:
        if isinstance(expr, ir.Const):
            return self.given("", np.float32(expr.value) if expr.kind == "real" else expr.value)
        if isinstance(expr, ir.Position):
            return self.given("", self.grid.position(expr.index))
        if isinstance(expr, ir.Ref):
            return self._access(expr, env) if expr.at else self.read(expr, env)
        if isinstance(expr, ir.Call):
            return self.call(expr, [self.value(arg, env) for arg in expr.args])
        if expr.index not in self.grid.indices:
            return self.summed(expr, env)
        return self.reduce(expr, self.value(expr.body, env))

    def _access(self, ref: ir.Ref, env: Mapping[str, V]) -> V:
        at = self.grid.subscripts(ref)
        if ref.name in self.grid.arrays:
            return self.given(ref.name, element(self.grid.arrays[ref.name], at))
        own: Any = self.read(ref, env)
        columns = at[-1] * self.grid.shapes[ref.name][-1].block
        if isinstance(own, tuple):
            return cast(V, type(own)(*(self.grid.across(each, columns) for each in own)))
        return cast(V, self.grid.across(own, columns))

    def summed(self, total: ir.Reduce, env: Mapping[str, V]) -> V:
        """A term is linear in both operands, so it is their product times its value at ones."""
        terms = ir.needed(self.grid.terms, ir.names_in(total.body))
        left, right = _operands(total.body, {term.name: term.expr for term in terms})
        times, plus = (
            ir.Call("real", total.body.varies, total.loc, sign, (total, total)) for sign in "*+"
        )
        result = None
        for stretch in self.grid.stretches:
            known = {**dict.fromkeys(stretch.operands, 1.0), **stretch.scales}
            here = {**env, **{name: self.given(name, value) for name, value in known.items()}}
            product = self.product(stretch.operands[left], stretch.operands[right])
            part = self.call(times, [product, self.value(total.body, self.define(terms, here))])
            result = part if result is None else self.call(plus, [result, part])
        return self.given("", 0.0) if result is None else result

    def read(self, ref: ir.Ref, env: Mapping[str, V]) -> V:
        return env[ref.name]

    @abstractmethod
    def given(self, name: str, value: Any) -> V:
        """An input, or with no name a constant."""

    @abstractmethod
    def call(self, call: ir.Call, args: list[V]) -> V: ...

    @abstractmethod
    def reduce(self, reduction: ir.Reduce, body: V) -> V: ...

    @abstractmethod
    def product(self, left: Array, right: Array) -> V:
        """Of the operands [m, k] and [n, k]."""


class Exact(Interpreter[Array]):
    """The values themselves, in float64."""

    def given(self, name: str, value: Any) -> Array:
        array = np.asarray(value)
        return np.asarray(array, _NUMPY["real"]) if array.dtype.kind == "f" else array

    def read(self, ref: ir.Ref, env: Mapping[str, Array]) -> Array:
        return np.asarray(env[ref.name], _NUMPY[ref.kind])

    def call(self, call: ir.Call, args: list[Array]) -> Array:
        return np.asarray(meaning(call)(*args), _NUMPY[call.kind])

    def reduce(self, reduction: ir.Reduce, body: Array) -> Array:
        return np.asarray(self.grid.reduced(reduction.op, reduction, body), _NUMPY[reduction.kind])

    def product(self, left: Array, right: Array) -> Array:
        return np.asarray(left @ right.T)


def _operands(term: ir.Expr, definitions: Mapping[str, ir.Expr]) -> tuple[str, str]:
    """The inputs [m, k] and [n, k] that it multiplies."""
    found, waiting = {}, [term]
    while waiting:
        expr = waiting.pop()
        if isinstance(expr, ir.Call):
            waiting += [arg for arg in expr.args if ir.K in arg.varies]
        elif isinstance(expr, ir.Ref) and expr.name in definitions:
            waiting += [definitions[expr.name]] * (ir.K in definitions[expr.name].varies)
        elif isinstance(expr, ir.Ref):
            found[ir.M in expr.varies] = expr.name
    return found[True], found[False]


def reduce(op: ir.Reduction, values: Array, axis: int) -> Array:
    """Keeps the axis. Over nothing, `max` is minus infinity and `min` is infinity."""
    return np.asarray(REDUCTIONS[op].numpy(values, axis))


def evaluate(expr: ir.Expr, env: Mapping[str, float | int | bool]) -> float | int | bool:
    """The value of an expression over single numbers, such as a schedule's constraint."""
    result: float | int | bool = Grid().value(expr, env).item()
    return result


def parameters(
    op: ir.Embedding | ir.TensorOp, given: Mapping[str, Any], table: int = 0
) -> dict[str, Any]:
    """The given values or the defaults, rounded to f32. A tuple has a value for each table."""
    known = [param.name for param in op.params]
    if unknown := [name for name in given if name not in known]:
        has = ", ".join(known) or "none"
        raise ArgumentError(f"{op.name} has no parameter `{unknown[0]}`; it has {has}")
    values = {}
    for param in op.params:
        if (value := given.get(param.name, param.default)) is not None:
            values[param.name] = float(np.float32(value[table] if type(value) is tuple else value))
        elif param.used:
            raise ArgumentError(f"{op.name} needs the parameter `{param.name}`")
    return values
