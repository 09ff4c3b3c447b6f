"""How far a right kernel, which works in f32, may be from the reference."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from opforge.dsl import ir
from opforge.dsl.builtins import BUILTINS, FAST_ERROR
from opforge.dsl.reference.evaluator import Array, Exact, Grid, Interpreter, Sheet

# As shares of a value. That of a sum is a share of the sum of its terms' magnitudes.
_ROUNDING, _FUNCTION, _SUM = 2.0**-23, 2.0**-21, 2.0**-18
_WHOLE = 2.0**-20  # Of a sum that is exact until its terms are scaled.
_LEAST = 2.0**-126  # Anything smaller may be flushed to zero.
_NEGLIGIBLE = 1e-32  # As is a quotient by what overflows f32, which a kernel takes for zero.
_ARITHMETIC = ("+", "-", "*")
_UNROUNDED = ("if", "negate", "abs", "sign", "max", "min", "clamp", "floor", "ceil", "round")
_EXACT_SUMS = 2**12  # Matrix cores add whole numbers exactly, while their sum is below this.


class _Bounded(NamedTuple):
    value: Array
    error: Array  # For a truth value, whether it may be the other.


def errors(
    sheet: Sheet, product_error: float = 0.0, doubts: Mapping[str, Array] | None = None
) -> dict[str, Array]:
    """For each result. `doubts` are those of inputs. `product_error` is a share, as for a sum."""
    bounded = _Bounds(sheet.grid, product_error, doubts or {}).run(sheet)
    return {name: bounded[name].error + _NEGLIGIBLE for name in sheet.results}


def share(sheet: Sheet) -> float:
    """The largest error of its one result, as a share of its largest value."""
    ((name, error),) = errors(sheet).items()
    largest = finite_part(abs(sheet.values()[name])).max(initial=0)
    return float(finite_part(error).max(initial=0) / largest) if largest else 0.0


class _Bounds(Interpreter[_Bounded]):
    """An operation's error is its own rounding, and how far its operands' errors can move it.

    So a jump, as of `sign` or `if`, may fall either way where an operand is within its error of it.
    """

    def __init__(self, grid: Grid, product_error: float, doubts: Mapping[str, Array]) -> None:
        super().__init__(grid)
        self._exact, self._product_error, self._doubts = Exact(grid), product_error, doubts

    def given(self, name: str, value: Any) -> _Bounded:
        """A constant or a parameter with many digits stands for a number that f32 may lack."""
        array = self._exact.given(name, value)
        if name in self._doubts:
            return _Bounded(array, self._doubts[name])
        short = array.ndim or array.dtype.kind != "f" or np.frexp(array)[0] % 2**-12 == 0
        return _Bounded(array, np.zeros(()) if short else finite_part(_ROUNDING / 2 * abs(array)))

    def read(self, ref: ir.Ref, env: Any) -> _Bounded:
        value, error = env[ref.name]
        return _Bounded(self._exact.read(ref, {ref.name: value}), error)

    def call(self, call: ir.Call, args: list[_Bounded]) -> _Bounded:
        if isinstance(
            call, ir.Extern
        ):  # Its body may be as far off as its meaning would be in f32.
            fn = call.callee
            value, error = self.value(fn.meaning, dict(zip(fn.params, args, strict=True)))
            return _Bounded(value, error + finite_part(_FUNCTION * abs(value)))
        values = [arg.value for arg in args]
        value, error = self._exact.call(call, values), np.zeros(())
        if call.kind == "bool" and call.args[:1] == call.args[1:]:  # As in `x == x`.
            return _Bounded(value, error)
        rounds = call.kind == "real" and call.function.split()[0] not in (*_UNROUNDED, "cast")
        function = rounds and call.function not in (*_ARITHMETIC, "real")
        for at, (arg, doubt) in enumerate(args):
            doubt = doubt + finite_part(_ROUNDING * abs(arg)) if function else doubt
            if doubt.any():
                others = [[*values[:at], x, *values[at + 1 :]] for x in _around(arg, doubt)]
                moves = [_distance(self._exact.call(call, other), value) for other in others]
                error = error + np.maximum(moves[0], moves[-1])
        if rounds:
            own = finite_part((_FUNCTION if function else _ROUNDING) * abs(value)) + _LEAST
            if BUILTINS[call.function].approximate:
                own = own + finite_part(FAST_ERROR * np.maximum(abs(value), 1))
            exact = not function and (error == 0) & (value.astype(np.float32) == value)
            error = error + np.where(exact, 0, own)
        return _Bounded(value, error)

    def reduce(self, reduction: ir.Reduce, body: _Bounded) -> _Bounded:
        value, (terms, doubt) = self._exact.reduce(reduction, body.value), body
        if reduction.op in ("sum", "mean"):
            error = self._exact.reduce(reduction, in_a_sum(terms, doubt))
        elif reduction.op == "argmax":  # Any term that may be the largest may be named.
            grid, at = self.grid, self.grid.position(ir.Index(reduction.index))
            least = grid.reduced("max", reduction, terms - doubt)
            unsure = grid.reduced("max", reduction, doubt + np.zeros_like(terms)) > 0
            away = np.where(unsure & (terms + doubt >= least), _distance(at, value), 0)
            error = np.maximum(grid.reduced("max", reduction, away), 0)
        else:
            ends = [self._exact.reduce(reduction, terms + side * doubt) for side in (-1, 1)]
            error = np.maximum(*(_distance(end, value) for end in ends))
        return _Bounded(value, error)

    def product(self, left: Array, right: Array) -> _Bounded:
        magnitude = finite_part(abs(left) @ abs(right).T)
        whole = all((x == np.rint(x)).all() for x in (left, right))
        exact = whole and magnitude.max(initial=0) < _EXACT_SUMS
        return _Bounded(left @ right.T, magnitude * (_WHOLE if exact else self._product_error))


def in_a_sum(terms: Array, doubt: Array) -> Array:
    """What each term adds to the error of their sum."""
    return doubt + finite_part(_SUM * abs(terms))


def _around(value: Array, error: Array) -> list[Array]:
    if value.dtype == bool:
        return [value ^ (error > 0)]
    return [np.asarray(value + side * error).astype(value.dtype) for side in (-1, 1)]


def _distance(one: Array, other: Array) -> Array:
    """0 where there is none, as from a NaN."""
    return np.asarray(np.fmax(abs(one.astype(np.float64) - other), 0))


def finite_part(values: Array) -> Array:
    """With 0 for the others, which must not widen a tolerance."""
    return np.where(np.isfinite(values), values, 0)
