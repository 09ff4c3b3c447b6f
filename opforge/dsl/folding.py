"""Constant folding, under as much of a variant as is known."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from operator import is_

import numpy as np

from opforge.dsl import nodes
from opforge.dsl.builtins import BUILTINS
from opforge.dsl.checked import Choice, Largest, Meaning, TypeUse
from opforge.dsl.diagnostics import Problem
from opforge.dsl.dtypes import F32, DType
from opforge.dsl.ir import Call, Const, Equation, Expr, Loc, Reduce, Ref

_RIGHT_IDENTITY = {"+": 0, "-": 0, "*": 1, "/": 1, "^": 1}
_LEFT_IDENTITY = {"+": 0, "*": 1}


class Folder:
    """Folds the expressions of one block, given its equations in dependency order."""

    def __init__(self, values: Mapping[str, str], arch: str | None = None):
        self.values, self.arch = values, arch
        self.types_used: list[tuple[TypeUse, Meaning]] = []
        self._known: dict[str, Expr] = {}

    def fork(self) -> "Folder":
        """A folder for another block of the same op."""
        other = Folder(self.values, self.arch)
        other.types_used = self.types_used
        return other

    def dtype(self, use: TypeUse) -> DType:
        assert self.arch
        meaning = use.meaning(self.values, self.arch)
        self.types_used.append((use, meaning))
        return meaning.dtype

    def equation(self, equation: Equation) -> Equation:
        """Later uses of an equation that is only a constant or a name become that."""
        expr = self.fold(equation.expr)
        if isinstance(expr, Const | Ref):
            self._known[equation.name] = expr
        return equation if expr is equation.expr else replace(equation, expr=expr)

    def equations(
        self, equations: Iterable[Equation], avoid: Collection[str] = (), taken: Iterable[str] = ()
    ) -> tuple[Equation, ...]:
        """An equation with a name in `avoid` gets a new one, which is not in `taken` either."""
        given = tuple(equations)
        names = {*avoid, *taken, *(equation.name for equation in given)}
        folded = []
        for equation in map(self.equation, given):
            if equation.name in avoid:
                name = fresh(equation.name, names)
                ref = Ref(equation.expr.kind, frozenset(equation.indices), equation.loc, name)
                self._known.setdefault(equation.name, ref)
                equation = replace(equation, name=name)
            folded.append(equation)
        return tuple(folded)

    def constant(self, expr: Expr) -> bool | int | float:
        """The value of an expression that reads nothing but the variant."""
        folded = self.fold(expr)
        assert isinstance(folded, Const)
        return folded.value

    def fold(self, expr: Expr) -> Expr:
        if isinstance(expr, Call):
            return self._call(expr)
        if isinstance(expr, Choice):
            if (value := self.values.get(expr.name)) is None:
                return expr
            return nodes.const(int(value) if expr.value is None else value == expr.value, expr.loc)
        if isinstance(expr, Largest):
            if self.arch is None or (expr.type.axis and expr.type.axis not in self.values):
                return expr
            return nodes.const(self.dtype(expr.type).largest, expr.loc)
        if isinstance(expr, Ref):
            return self._known.get(expr.name, expr)
        if isinstance(expr, Reduce):
            body = self.fold(expr.body)
            if expr.op != "sum" and all(index.name != expr.index for index in body.varies):
                return body
            return nodes.reduce(expr.op, expr.index, body, expr.block, expr.loc)
        return expr

    def _call(self, call: Call) -> Expr:
        first = self.fold(call.args[0])
        if isinstance(first, Const):  # What is not taken may divide by zero, so it is not folded.
            if call.function == "if":
                return self.fold(call.args[1 if first.value else 2])
            if call.function == ("or" if first.value else "and"):
                return first
        args = (first, *map(self.fold, call.args[1:]))
        simpler = _simplify(call.function, args, call.loc)
        if simpler is not None:
            return simpler
        return (
            call if all(map(is_, args, call.args)) else nodes.call(call.function, call.loc, *args)
        )


def fresh(name: str, taken: set[str]) -> str:
    """`name`, numbered if it is in `taken`, to which it is added."""
    candidate, number = name, 1
    while candidate in taken:
        number += 1
        candidate = f"{name}{number}"
    taken.add(candidate)
    return candidate


def _simplify(function: str, args: tuple[Expr, ...], loc: Loc) -> Expr | None:
    first, last = args[0], args[-1]
    if function in ("/", "//", "%") and isinstance(last, Const) and np.float32(last.value) == 0:
        raise Problem(loc, "division by zero", "the divisor is the constant 0: add a small number")
    values = [arg.value for arg in args if isinstance(arg, Const)]
    if len(values) == len(args):
        return _evaluate(nodes.call(function, loc, *args), values)
    if function == "real":
        return _to_real(first)
    if function == "if":
        return last if args[1] == last else None
    if function in ("and", "or"):
        for one, other in ((first, last), (last, first)):
            if isinstance(one, Const):
                return one if one.value == (function == "or") else other
    if isinstance(last, Const) and _RIGHT_IDENTITY.get(function) == last.value:
        return first
    if isinstance(first, Const) and _LEFT_IDENTITY.get(function) == first.value:
        return last
    return None


def _to_real(expr: Expr) -> Expr:
    if isinstance(expr, Const):
        return nodes.const(float(expr.value), expr.loc)
    if isinstance(expr, Call) and expr.function == "if":
        return nodes.call("if", expr.loc, expr.args[0], *map(_to_real, expr.args[1:]))
    return nodes.as_real(expr)


def _evaluate(call: Call, values: list[float]) -> Const:
    function = BUILTINS[call.function].numpy
    with np.errstate(all="ignore"):
        result = np.asarray(function(*values)).item()
        if call.kind == "int" and call.function in ("+", "-", "*", "negate", "abs"):
            exact = function(*(np.array([value], object) for value in values))[0]
            if abs(exact) >= 2**63:
                raise Problem(call.loc, "this constant does not fit in 64 bits", "use reals")
    if call.kind == "real" and np.isnan(result):
        raise Problem(call.loc, "this constant is not a number", "check the sign of the operand")
    if call.kind == "real" and abs(result) > F32.largest * (1 + 2**-25):
        raise Problem(call.loc, "this constant overflows f32", "the largest is `largest(f32)`")
    return nodes.const(result, call.loc)
