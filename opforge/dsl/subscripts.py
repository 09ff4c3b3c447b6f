"""Computed subscripts: what they may read, their values, and which rows they gather."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction
from typing import Any

import numpy as np

from opforge.dsl import ir, limits, nodes
from opforge.dsl.builtins import meaning
from opforge.dsl.diagnostics import Problem
from opforge.dsl.folding import fresh
from opforge.dsl.ir import Equation, Expr, Index, Position, Ref
from opforge.dsl.printing import format_expr

Shapes = Mapping[str, tuple[Index, ...]]

WIDEST = 128  # Of the block of columns that a neighbour lies in.


class Mover:
    """Replaces a use of an equation at other subscripts by its right side at those.

    It leaves alone an equation that `stays`, which is by default one that needs a reduction.
    """

    def __init__(self, shapes: Shapes, equations: Iterable[Equation]) -> None:
        self.shapes, self.definitions = dict(shapes), dict[str, Expr]()
        self.reduced: set[str] = set()
        self._equations, self._room = tuple(equations), 2 * limits.NODES

    def equations(self) -> tuple[Equation, ...]:
        done = []
        for equation in self._equations:
            self._loc, expr = equation.loc, equation.expr
            if _computes(expr):
                nodes.measure(expr := self.visit(expr), equation.loc)
            self.shapes[equation.name] = tuple(i for i in equation.indices if i != ir.G)
            self.definitions[equation.name] = expr
            if ir.names_in(expr) & self.reduced or any(type(x) is ir.Reduce for x in ir.walk(expr)):
                self.reduced.add(equation.name)
            done.append(replace(equation, expr=expr))
        return tuple(done)

    def stays(self, ref: Ref) -> bool:
        return ref.name in self.reduced

    def visit(self, expr: Expr, depth: int = 1) -> Expr:
        self._spend(depth)
        if not (isinstance(expr, Ref) and expr.at):
            return nodes.mapped(expr, lambda each: self.visit(each, depth + 1))
        return self.access(
            nodes.subscripted(expr, (self.subscript(x, depth) for x in expr.at)), depth
        )

    def access(self, ref: Ref, depth: int) -> Expr:
        indices = self.shapes[ref.name]
        if all(map(is_own, ref.at, indices)):
            return Ref(ref.kind, frozenset(indices), ref.loc, ref.name)
        if ref.name not in self.definitions or self.stays(ref):
            return ref
        places = {
            i.name: (i.block, x) for i, x in zip(indices, ref.at, strict=True) if not is_own(x, i)
        }
        return self.moved(self.definitions[ref.name], places, depth + 1)

    def moved(self, expr: Expr, places: Mapping[str, tuple[int, Expr]], depth: int) -> Expr:
        """`places` has, for an index, a block and the subscript that stands for it."""
        self._spend(depth)
        if not any(index.name in places for index in expr.varies):
            return expr
        if isinstance(expr, Position):
            block, at = places[expr.name]
            if (ratio := expr.index.block // block) == 1:
                return at
            return nodes.call("//", expr.loc, at, nodes.const(ratio, expr.loc))
        if not isinstance(expr, Ref):
            return nodes.mapped(expr, lambda each: self.moved(each, places, depth + 1))
        own = expr.at or [nodes.position(index, expr.loc) for index in self.shapes[expr.name]]
        moved = nodes.subscripted(expr, (self.moved(each, places, depth + 1) for each in own))
        return self.access(moved, depth)

    def subscript(self, expr: Expr, depth: int = 1) -> Expr:
        """With its equations written out."""
        self._spend(depth)
        found = self.visit(expr, depth + 1) if isinstance(expr, Ref) and expr.at else expr
        if isinstance(found, ir.Reduce) or (isinstance(found, Ref) and found.name in self.reduced):
            fix = "compare it with an index instead, as in `sum(n: if n == best[m] then ...)`"
            raise Problem(expr.loc, "a subscript cannot depend on a reduction", fix)
        if type(found) is Ref and found.name in self.definitions:
            return self.subscript(self.definitions[found.name], depth + 1)
        if isinstance(found, Ref):
            return found
        return nodes.mapped(found, lambda each: self.subscript(each, depth + 1))

    def _spend(self, depth: int) -> None:
        self._room -= 1
        if depth > limits.DEPTH:
            raise nodes.too_deep(self._loc)
        if self._room < 0:
            raise nodes.too_large(self._loc)


def guarded(equations: tuple[Equation, ...], inputs: Collection[ir.Tensor]) -> tuple[Equation, ...]:
    """Keeps a subscript in range where its branch is not taken, if that needs no more to tell."""
    if not any(_computes(equation.expr) for equation in equations):
        return equations
    mover = Mover({tensor.name: tensor.indices for tensor in inputs}, equations)
    mover.equations()
    readable = _readable(inputs)

    def as_guard(condition: Expr) -> tuple[Expr, ...]:
        with suppress(Problem):
            written_out = mover.subscript(condition)
            refs = (node for node in ir.walk(written_out) if isinstance(node, Ref))
            if all(
                ref.name in (("m", "n") if isinstance(ref, Position) else readable) for ref in refs
            ):
                return (written_out,)
        return ()

    def safe(ref: Ref, subscript: Expr, index: Index, guards: tuple[Expr, ...]) -> Expr:
        axes, loc = {each.name for each in subscript.varies}, subscript.loc
        otherwise: Expr = nodes.const(0, loc)
        if neighbour := (axes, index) == ({"n"}, ir.N) and ref.name in mover.reduced:
            block = math.gcd(*(each.block for each in subscript.varies))
            first = nodes.position(Index("n", block), loc)
            otherwise = nodes.call("*", loc, first, nodes.const(block, loc))
        for guard in guards if not is_own(subscript, index) else ():
            slope, period = pattern(guard)
            periodic = slope == 0 and WIDEST % period == 0
            if {each.name for each in guard.varies} == axes and (periodic or not neighbour):
                subscript = nodes.call("if", loc, guard, subscript, otherwise)
        return subscript

    def visit(expr: Expr, guards: tuple[Expr, ...]) -> Expr:
        if not _computes(expr):
            return expr
        if isinstance(expr, ir.Call) and expr.function == "if":
            condition, taken = visit(expr.args[0], guards), as_guard(expr.args[0])
            other = tuple(nodes.call("not", expr.loc, guard) for guard in taken)
            then, rest = visit(expr.args[1], guards + taken), visit(expr.args[2], guards + other)
            return nodes.with_args(expr, (condition, then, rest))
        if isinstance(expr, ir.Reduce):
            guards = tuple(x for x in guards if all(i.name != expr.index for i in x.varies))
        found = nodes.mapped(expr, lambda each: visit(each, guards))
        if not isinstance(found, Ref):
            return found
        pairs = zip(found.at, mover.shapes[found.name], strict=True)
        return nodes.subscripted(found, (safe(found, *pair, guards) for pair in pairs))

    done = tuple(replace(equation, expr=visit(equation.expr, ())) for equation in equations)
    for equation in done:
        nodes.measure(equation.expr, equation.loc)
    return done


def _computes(expr: Expr) -> bool:
    return any(isinstance(node, Ref) and node.at for node in ir.walk(expr))


def _readable(inputs: Iterable[ir.Tensor]) -> set[str]:
    return {tensor.name for tensor in inputs if tensor.dtype.is_integer and not tensor.stacked}


def is_own(subscript: Expr, index: Index) -> bool:
    return isinstance(subscript, Position) and subscript.index == index


def lookups_in(exprs: Iterable[Expr], shapes: Shapes) -> Iterator[ir.Lookup]:
    """Each after those that it reads."""
    for ref in (node for expr in exprs for node in ir.walk(expr) if isinstance(node, Ref)):
        for subscript, index in zip(ref.at, shapes.get(ref.name, ()), strict=False):
            if not is_own(subscript, index):
                yield ir.Lookup(ref.name, subscript, index)


def check_lookup(lookup: ir.Lookup, inputs: Iterable[ir.Tensor]) -> None:
    """Its range can be checked before, or beside, the kernels that use it."""
    readable = _readable(inputs)
    for ref in (node for node in ir.walk(lookup.subscript) if isinstance(node, Ref)):
        if ref.name not in (("m", "n") if isinstance(ref, Position) else readable):
            cause = "a subscript reads only m, n, and int inputs that have no batch or group"
            raise Problem(ref.loc, cause, "compute it beforehand, and pass it as an int input")
    if len({index.name for index in lookup.subscript.varies}) > 1:
        cause = "a subscript varies along rows or along columns, not both"
        raise Problem(lookup.subscript.loc, cause, "give the tensor an index for each")


def with_gathers(
    equations: tuple[Equation, ...], inputs: Iterable[ir.Tensor], taken: set[str]
) -> tuple[tuple[ir.Gather, ...], tuple[Equation, ...]]:
    """Names the rows of a GEMM's operands, scales and values for a row that are gathered."""
    tensors, gathers = {t.name: t for t in inputs}, dict[Expr, ir.Gather]()

    def named(expr: Expr) -> Expr:
        if not (isinstance(expr, Ref) and expr.at and expr.name in tensors):
            return nodes.mapped(expr, named)
        source, row = tensors[expr.name], expr.at[0]
        along_k = any(index.name == "k" for index in source.indices)
        by_rows = all(index.name == "m" for index in row.varies) and not source.stacked
        if not by_rows or not all(index.name == "k" for index in source.indices[1:]):
            if along_k:
                cause = "of operands and their scales, only the rows along m can be gathered"
                fix = "write `a[token[m], k]` for an input `a[t, k]`, and slice weights beforehand"
                raise Problem(expr.loc, cause, fix)
            return expr
        if expr not in gathers:
            indices = (ir.M, *source.indices[1:])
            tensor = ir.Tensor(fresh(f"{source.name}.rows", taken), indices, source.dtype)
            gathers[expr] = ir.Gather(tensor, source, row)
        tensor = gathers[expr].tensor
        return Ref(expr.kind, frozenset(tensor.indices), expr.loc, tensor.name)

    rewritten = tuple(replace(equation, expr=named(equation.expr)) for equation in equations)
    return tuple(gathers.values()), rewritten


def values_of(
    subscript: Expr, positions: Mapping[str, Any], arrays: Mapping[str, Any], shapes: Shapes
) -> Any:
    """At these positions along m and n. `arrays` are the inputs that it reads."""
    if isinstance(subscript, ir.Const):
        return np.asarray(subscript.value)
    if isinstance(subscript, Position):
        return np.asarray(positions[subscript.name] // subscript.index.block)
    if isinstance(subscript, Ref):
        at = subscript.at or [nodes.position(i, subscript.loc) for i in shapes[subscript.name]]
        found = element(
            arrays[subscript.name], [values_of(x, positions, arrays, shapes) for x in at]
        )
        return found.astype(np.int64)
    assert isinstance(subscript, ir.Call), "a subscript has no reduction"
    with np.errstate(all="ignore"):
        args = (values_of(arg, positions, arrays, shapes) for arg in subscript.args)
        return np.asarray(meaning(subscript)(*args))


def element(array: Any, at: list[Any]) -> Any:
    """Of its first axes. It is 0 where a subscript is out of range."""
    if not at:
        return array.reshape(())
    at = list(np.broadcast_arrays(*at))
    inside = np.all(
        [(x >= 0) & (x < size) for x, size in zip(at, array.shape, strict=False)], axis=0
    )
    found = np.zeros(inside.shape + array.shape[len(at) :], array.dtype)
    found[inside] = array[tuple(x[inside] for x in at)]
    return found


def first_outside(
    lookup: ir.Lookup,
    sizes: Mapping[str, int],
    arrays: Mapping[str, Any],
    shapes: Shapes,
    rows: int | None = None,
) -> str:
    """Tells of the first value that is out of range, if any. Only so many `rows` count."""
    axis = min((index.name for index in lookup.subscript.varies), default="m")
    positions = np.arange(sizes[axis] if axis == "n" or rows is None else rows)
    values = values_of(lookup.subscript, {axis: positions}, arrays, shapes)
    values = np.broadcast_to(values, positions.shape)
    size = -(-sizes[lookup.extent.name] // lookup.extent.block)
    if not (outside := np.flatnonzero((values < 0) | (values >= size))).size:
        return ""
    at, room = outside[0], f"expected 0 to {size - 1}" if size else "but that index is empty"
    found = f"{format_expr(lookup.subscript)} is {values[at]} at {axis} = {at}"
    return f"{found}, as a subscript of {lookup.name}; {room}"


def reads_inputs(lookup: ir.Lookup) -> bool:
    """If not, the sizes alone tell whether it is in range."""
    return bool(ir.names_in(lookup.subscript))


def pattern(expr: ir.Expr) -> tuple[Fraction | None, int]:
    """A slope and a period, such that it rises by their product over each period; or no slope."""
    if isinstance(expr, ir.Const):
        return Fraction(0), 1
    if isinstance(expr, ir.Position) and expr.name == "n":
        return Fraction(1, expr.index.block), expr.index.block
    if not isinstance(expr, ir.Call):
        return None, 1
    found = [pattern(arg) for arg in expr.args]
    slopes, period = [x for x, _ in found if x is not None], math.lcm(*(x for _, x in found))
    if len(slopes) < len(found):
        return None, 1
    match expr.function, expr.args:
        case "+", _:
            return slopes[0] + slopes[1], period
        case "-", _:
            return slopes[0] - slopes[1], period
        case "negate", _:
            return -slopes[0], period
        case ("*", (ir.Const(value=int(by)), _)) | ("*", (_, ir.Const(value=int(by)))):
            return (slopes[0] + slopes[1]) * by, period
        case "//" | "%", (_, ir.Const(value=int(by))):
            slope = slopes[0] / by
            return slope * (expr.function == "//"), period * (slope * period).denominator
        case "if", _ if not slopes[0] and slopes[1] == slopes[2]:
            return slopes[1], period
    return None if any(slopes) else Fraction(0), period
