"""Constant folding, under as much of a variant as is known."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from operator import is_

import numpy as np

from opforge.dsl import nodes
from opforge.dsl.builtins import FAST, meaning
from opforge.dsl.checked import Choice, Largest, Meaning, TypeUse, specificity
from opforge.dsl.diagnostics import Problem
from opforge.dsl.dtypes import F32, DType
from opforge.dsl.ir import Call, Const, Equation, Expr, Extern, Loc, Position, Reduce, Ref

_RIGHT_IDENTITY = {"+": 0, "-": 0, "*": 1, "/": 1, "^": 1}
_LEFT_IDENTITY = {"+": 0, "*": 1}


class Folder:
    """Folds the expressions of one block, given its equations in dependency order."""

    def __init__(self, values: Mapping[str, str], arch: str | None = None):
        self.values, self.arch = values, arch
        self.types_used: list[tuple[TypeUse, Meaning]] = []
        self.notes: list[str] = []  # For the user: each `extern fn` that has no body here.
        self._fast = False
        self._known: dict[str, Expr] = {}

    def fork(self, fast: Expr | None = None) -> "Folder":
        """A folder for another block of the same op. `fast` is whether that has `math fast`."""
        other = Folder(self.values, self.arch)
        other.types_used, other.notes = self.types_used, self.notes
        other._fast = fast is not None and bool(self.constant(fast))
        return other

    def dtype(self, use: TypeUse) -> DType:
        assert self.arch
        meant = use.meaning(self.values, self.arch)
        self.types_used.append((use, meant))
        return meant.dtype

    def _knows(self, use: TypeUse) -> bool:
        return self.arch is not None and (use.axis is None or use.axis in self.values)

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
            if not self._knows(expr.type):
                return expr
            return nodes.const(self.dtype(expr.type).largest, expr.loc)
        if isinstance(expr, Ref) and not isinstance(expr, Position):
            return nodes.mapped(expr, self.fold) if expr.at else self._known.get(expr.name, expr)
        if isinstance(expr, Reduce):
            body = self.fold(expr.body)
            constant = all(index.name != expr.index for index in body.varies)
            if constant and expr.op in ("mean", "max", "min"):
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
        if isinstance(call, Extern):
            return self._extern(call, (first, *map(self.fold, call.args[1:])))
        if call.function == "cast" and isinstance(to := call.args[1], Largest):
            if not self._knows(to.type):
                return nodes.with_args(call, (first, to))
            return _cast(first, self.dtype(to.type), call.loc)
        args = (first, *map(self.fold, call.args[1:]))
        simpler = _simplify(call.function, args, call.loc)
        if simpler is not None:
            return simpler
        if self._fast and call.function in FAST:
            return nodes.call(FAST[call.function], call.loc, *args)
        return call if all(map(is_, args, call.args)) else nodes.with_args(call, args)

    def _extern(self, call: Extern, args: tuple[Expr, ...]) -> Expr:
        if (arch := self.arch) is None:
            return nodes.with_args(call, args)
        fn = call.callee
        bodies = sorted(fn.bodies, key=lambda body: specificity(body.platform, arch))
        best = tuple(body for body in bodies[-1:] if specificity(body.platform, arch))
        call = replace(call, callee=replace(fn, meaning=self.fork().fold(fn.meaning), bodies=best))
        if len(values := [arg.value for arg in args if isinstance(arg, Const)]) == len(args):
            return _evaluate(call, values)
        if not best:
            place = f"{fn.loc.file}:{fn.loc.line}"
            self.notes.append(f"{place}: on {arch} {fn.name} has no body, so its meaning runs")
        return nodes.with_args(call, args)


def _cast(value: Expr, dtype: DType, loc: Loc) -> Expr:
    def call(function: str, *args: Expr) -> Expr:
        return _simplify(function, args, loc) or nodes.call(function, loc, *args)

    if not dtype.is_integer:
        return call(f"cast {dtype}", call("real", value) if value.kind == "int" else value)
    whole = value if value.kind == "int" else call("int", call("round", value))
    return call(
        "clamp", whole, nodes.const(-dtype.largest - 1, loc), nodes.const(dtype.largest, loc)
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
    if function == "floor" and isinstance(first, Call) and first.function == "/":
        return nodes.call("//", loc, *first.args)  # A quotient that is 1 ulp low would lose 1.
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
    function = meaning(call)
    with np.errstate(all="ignore"):
        result = np.asarray(function(*values)).item()
        if call.kind == "int" and call.function in ("+", "-", "*", "negate", "abs"):
            exact = function(*(np.array([value], object) for value in values))[0]
            if abs(exact) >= 2**63:
                raise Problem(call.loc, "this constant does not fit in 64 bits", "use reals")
    if call.kind == "real" and np.isnan(result):
        raise Problem(call.loc, "this constant is not a number", "check the sign of the operand")
    if call.kind == "real" and not F32.fits(result) and not any(map(math.isinf, values)):
        raise Problem(call.loc, "this constant overflows f32", "the largest is `largest(f32)`")
    return nodes.const(result, call.loc)
