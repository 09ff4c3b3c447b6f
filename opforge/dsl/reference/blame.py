"""Follows a result that is not finite back to the operation that first made it so.

An infinity that no result shows, as in `1 / (1 + exp(x))` or a branch that is not taken, is not
blamed. Nor is one that an input or the spec's own `inf` brings.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from opforge.dsl import ir
from opforge.dsl.diagnostics import error_at
from opforge.dsl.dtypes import DType
from opforge.dsl.printing import format_expr
from opforge.dsl.reference.evaluator import Array, Exact, Interpreter, Sheet

# Who made a value, if it is no origin's number. The least of several comes first.
_INPUT, _WRITTEN, _NOBODY = -1, 2**30, 2**30 + 1
_MOST_LINES = 12

Position = tuple[int, ...]


class _Blamed(NamedTuple):
    value: Array
    maker: Array


@dataclass(frozen=True)
class _Origin:
    """An operation whose value is not finite where `made`, though its operands are."""

    equation: ir.Equation
    expr: ir.Expr
    operands: list[Array]
    env: Mapping[str, _Blamed]
    value: Array
    made: Array


def not_finite(sheets: Iterable[Sheet]) -> str:
    """The first fault of these, as an error in the spec; or nothing.

    One that the equations have in float64 comes before one that only f32 or a store has.
    """
    sheets = list(sheets)
    for in_f32 in (False, True):
        for sheet in sheets:
            if found := _Blame(sheet, in_f32).fault():
                return found
    return next(filter(None, map(_overflow, sheets)), "")


def spelled(value: Any) -> str:
    number = np.asarray(value).item()
    if isinstance(number, float):
        return "NaN" if np.isnan(number) else f"{number:.6g}"
    return str(number).lower()


def too_large(value: Any, dtype: DType) -> str:
    return f"{spelled(value)}, and the largest {dtype} is {spelled(dtype.largest)}"


class _Blame(Interpreter[_Blamed]):
    def __init__(self, sheet: Sheet, in_f32: bool) -> None:
        super().__init__(sheet.grid)
        self._sheet, self._in_f32, self._exact = sheet, in_f32, Exact(sheet.grid)
        self._origins: list[_Origin] = []
        self._open: list[ir.Equation] = []  # A term's is within that of its sum.
        self._env: Mapping[str, _Blamed] = {}
        self._sum: ir.Reduce | None = None

    def fault(self) -> str:
        values, faults = self.run(self._sheet), []
        for name, dtype in self._sheet.results.items():
            value, maker = (self._full(array) for array in values[name])
            shown = (maker > _INPUT) & (maker < _WRITTEN) & ~np.isfinite(dtype.round(value))
            if shown.any():
                first = int(maker[shown].min())
                faults.append((first, name, _first(shown & (maker == first))))
        if not faults:
            return ""
        first, name, at = min(faults, key=lambda fault: fault[0])
        return self._describe(
            self._origins[first], at, f"{name} is {self._at(values[name].value, at)}"
        )

    def equation(self, equation: ir.Equation, env: Mapping[str, _Blamed]) -> _Blamed:
        self._open.append(equation)
        value = super().equation(equation, env)
        self._open.pop()
        return value

    def summed(self, total: ir.Reduce, env: Mapping[str, _Blamed]) -> _Blamed:
        outer, self._sum = self._sum, total
        value = super().summed(total, env)
        self._sum = outer
        return value

    def value(self, expr: ir.Expr, env: Mapping[str, _Blamed]) -> _Blamed:
        self._env = env
        return super().value(expr, env)

    def given(self, name: str, value: Any) -> _Blamed:
        array = self._exact.given(name, value)
        maker = _INPUT if name or array.ndim else _WRITTEN
        return _Blamed(array, np.where(np.isfinite(array), _NOBODY, maker))

    def read(self, ref: ir.Ref, env: Mapping[str, _Blamed]) -> _Blamed:
        """A sum of gradients may be beyond f32."""
        value, maker = env[ref.name]
        return self._made(ref, self._exact.read(ref, {ref.name: value}), maker, [])

    def call(self, call: ir.Call, args: list[_Blamed]) -> _Blamed:
        values, makers = zip(*args, strict=True)
        if call.function == "if":
            inherited = np.where(values[0], *makers[1:])
        else:
            inherited = np.min(np.broadcast_arrays(*makers), axis=0)
        return self._made(call, self._exact.call(call, list(values)), inherited, list(values))

    def reduce(self, reduction: ir.Reduce, body: _Blamed) -> _Blamed:
        makers = self.grid.reduced("min", reduction, body.maker.astype(np.float64))
        inherited = np.minimum(makers, _NOBODY).astype(np.int64)
        return self._made(reduction, self._exact.reduce(reduction, body.value), inherited, [])

    def product(self, left: Array, right: Array) -> _Blamed:
        return self.given("", left @ right.T)

    def _made(
        self, expr: ir.Expr, value: Array, inherited: Array, operands: list[Array]
    ) -> _Blamed:
        if self._in_f32 and expr.kind == "real":
            value = value.astype(np.float32).astype(np.float64)
        bad = ~np.isfinite(value)
        made = bad & ((inherited == _NOBODY) | ((inherited == _WRITTEN) & np.isnan(value)))
        maker = np.where(made, len(self._origins), np.where(bad, inherited, _NOBODY))
        if made.any():
            equation = self._open[-1]
            if self._sum and ir.K in expr.varies:  # Its operands are not at hand, as numbers.
                equation, expr, operands = self._open[0], self._sum, []
            self._origins.append(_Origin(equation, expr, operands, self._env, value, made))
        return _Blamed(value, maker)

    def _describe(self, origin: _Origin, result_at: Position, outcome: str) -> str:
        made, (equation, expr) = self._full(origin.made), (origin.equation, origin.expr)
        at = result_at
        if not made[at]:  # A reduction lies between them.
            nearest = np.argwhere(made)
            at = tuple(nearest[np.argmin((nearest != result_at) @ range(made.ndim, 0, -1))])
        value = self._at(origin.value, at)
        message = f"{equation.name} makes {'NaN' if value == 'NaN' else 'an infinity'}"
        message += " in f32, though not in float64" * self._in_f32
        inside = expr.loc.file == equation.loc.file and expr.loc.line >= equation.loc.line
        inside = inside and not expr.loc.text.lstrip().startswith(("fn ", "extern "))
        lines = [f"{format_expr(expr)} = {value}"]
        if isinstance(expr, ir.Call):
            lines += [
                f"{format_expr(arg)} = {self._at(operand, at)}"
                for arg, operand in zip(expr.args, origin.operands, strict=True)
                if not isinstance(arg, ir.Const | ir.Ref)
            ]
        if not isinstance(expr, ir.Reduce) or expr.index == "k":
            lines += self._sources(expr, origin.env, at)
        error = error_at(expr.loc if inside else equation.loc, message)
        where = _where(self._sheet, at, expr.varies | set(equation.indices))
        return "\n".join(
            [str(error), f"  {where}:", *(f"    {line}" for line in lines), f"  so {outcome}"]
        )

    def _sources(self, expr: ir.Expr, env: Mapping[str, _Blamed], at: Position) -> list[str]:
        """What `expr` reads, and what those read in turn, the nearest first."""
        defined = {equation.name: equation for equation in self._sheet.equations}
        lines, waiting = dict[str, str](), [expr]
        for each in waiting:
            for ref in _reads(each):
                if ref.name in env and ref.name not in lines and ir.K not in ref.varies:
                    lines[ref.name] = f"{format_expr(ref)} = {self._at(env[ref.name].value, at)}"
                    if equation := defined.get(ref.name):
                        lines[ref.name] += f", from line {equation.loc.line}"
                        waiting.append(equation.expr)
        return list(lines.values())[:_MOST_LINES]

    def _full(self, array: Array) -> Array:
        return np.broadcast_to(array, self.grid.shape)

    def _at(self, array: Array, at: Position) -> str:
        return spelled(self._full(array)[at])


def _reads(expr: ir.Expr) -> Iterable[ir.Ref]:
    """At one position, which leaves out the terms of reductions."""
    if type(expr) is ir.Ref and not expr.at:
        yield expr
    elif isinstance(expr, ir.Call):
        for arg in expr.args:
            yield from _reads(arg)
    elif isinstance(expr, ir.Reduce) and expr.index == "k":
        yield from _reads(expr.body)


def _overflow(sheet: Sheet) -> str:
    """Of a finite value, as it is stored."""
    values, equations = sheet.values(), {equation.name: equation for equation in sheet.equations}
    for name, dtype in sheet.results.items():
        value = np.broadcast_to(values[name], sheet.grid.shape)
        if (lost := np.isfinite(value) & ~np.isfinite(dtype.round(value))).any():
            at, equation = _first(lost), equations[name]
            error = error_at(equation.loc, f"{name} makes an infinity when it is stored as {dtype}")
            where = _where(sheet, at, equation.indices)
            lines = [f"{name} = {too_large(value[at], dtype)}"]
            for ref in dict.fromkeys(ref for ref in _reads(equation.expr) if ref.name in values):
                operand = np.broadcast_to(values[ref.name], value.shape)[at]
                lines.append(f"{format_expr(ref)} = {spelled(operand)}")
            return "\n    ".join([f"{error}\n  {where}:", *lines])
    return ""


def _first(mask: Array) -> Position:
    return tuple(int(at) for at in np.unravel_index(np.argmax(mask), mask.shape))


def _where(sheet: Sheet, at: Position, varies: Iterable[ir.Index]) -> str:
    """A table's row or lookup is named even though no expression has it as an index."""
    names = {"row", "lookup", *(index.name for index in varies)}
    parts = [
        f"{index}={sheet.numbers[index][number] if index in sheet.numbers else number}"
        for index, number in zip(sheet.grid.indices, at, strict=True)
        if index in names
    ]
    return f"at {place}" if (place := ", ".join(filter(None, [sheet.place, *parts]))) else "here"
