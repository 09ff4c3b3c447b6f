"""Constructors for IR nodes that work out `kind` and `varies`, and the size limits on them."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from opforge.dsl import limits
from opforge.dsl.builtins import BUILTINS
from opforge.dsl.diagnostics import Problem
from opforge.dsl.ir import (
    Call,
    Const,
    Expr,
    Extern,
    G,
    Index,
    Kind,
    Loc,
    Position,
    Reduce,
    Reduction,
    Ref,
)
from opforge.dsl.reductions import REDUCTIONS

NOWHERE: frozenset[Index] = frozenset()


def const(value: bool | int | float, loc: Loc) -> Const:
    kind: Kind = "bool" if isinstance(value, bool) else "int" if isinstance(value, int) else "real"
    return Const(kind, NOWHERE, loc, value)


def call(function: str, loc: Loc, *args: Expr) -> Call:
    """`args` already have the kinds that the builtin takes."""
    kind = args[-1].kind
    if function in BUILTINS and BUILTINS[function].typing == "compare":
        kind = "bool"
    elif function in ("real", "int"):
        kind = "real" if function == "real" else "int"
    return Call(kind, NOWHERE.union(*(arg.varies for arg in args)), loc, function, args)


def with_args(old: Call, args: Iterable[Expr]) -> Call:
    """The same call of other arguments, of the same kinds."""
    given = tuple(args)
    return replace(old, args=given, varies=NOWHERE.union(*(arg.varies for arg in given)))


def reduce(op: Reduction, index: str, body: Expr, block: int | None, loc: Loc) -> Reduce:
    varies = {other for other in body.varies if other.name != index}
    if block:
        varies.add(Index(index, block))
    return Reduce(
        "int" if REDUCTIONS[op].ranks else "real", frozenset(varies), loc, op, index, body, block
    )


def position(index: Index, loc: Loc) -> Position:
    return Position("int", frozenset({index}) - {G}, loc, index.name, index)


def subscripted(ref: Ref, at: Iterable[Expr]) -> Ref:
    given = tuple(at)
    return replace(ref, at=given, varies=NOWHERE.union(*(each.varies for each in given)))


def mapped(expr: Expr, change: Callable[[Expr], Expr]) -> Expr:
    """The same node, of its changed operands, term or subscripts."""
    if isinstance(expr, Call):
        return with_args(expr, map(change, expr.args))
    if isinstance(expr, Reduce):
        return reduce(expr.op, expr.index, change(expr.body), expr.block, expr.loc)
    return subscripted(expr, map(change, expr.at)) if isinstance(expr, Ref) and expr.at else expr


def as_real(expr: Expr) -> Expr:
    return call("real", expr.loc, expr) if expr.kind == "int" else expr


def substituted(expr: Expr, values: Mapping[str, Expr]) -> Expr:
    """`values` stand in for names, and have their kinds and indices."""
    if isinstance(expr, Call):
        return replace(expr, args=tuple(substituted(arg, values) for arg in expr.args))
    if isinstance(expr, Reduce):
        return replace(expr, body=substituted(expr.body, values))
    if isinstance(expr, Ref) and expr.at:
        return replace(expr, at=tuple(substituted(each, values) for each in expr.at))
    return expr if isinstance(expr, Const | Position) else values.get(expr.name, expr)


def rewritten(expr: Expr, values: Mapping[str, Expr]) -> Expr:
    """The same, where `values` may vary with other indices than the names do."""
    if type(expr) is Ref and not expr.at:
        return values.get(expr.name, expr)
    return mapped(expr, lambda part: rewritten(part, values))


def too_deep(loc: Loc) -> Problem:
    cause = f"this expression is nested over the limit of {limits.DEPTH} levels"
    return Problem(loc, cause, "split it into equations; each operator of a chain is a level")


def too_large(loc: Loc, limit: int = limits.NODES, scope: str = "block") -> Problem:
    cause = f"expanded, this {scope} is over the limit of {limit} operations"
    return Problem(loc, cause, "name a repeated value in an equation, which is computed once")


def measure(expr: Expr, loc: Loc, room: int = limits.NODES) -> int:
    """The size of `expr` as a tree. Raises as soon as it is too deep, or larger than `room`."""
    size, stack = 0, [(expr, 1)]
    while stack:
        node, depth = stack.pop()
        size += 1
        if size > room:
            raise too_large(loc)
        if depth > limits.DEPTH:
            raise too_deep(loc)
        if isinstance(node, Extern):
            stack.append((node.callee.meaning, depth + 1))
        if isinstance(node, Call):
            stack += [(arg, depth + 1) for arg in node.args]
        elif isinstance(node, Reduce):
            stack.append((node.body, depth + 1))
        elif isinstance(node, Ref):
            stack += [(each, depth + 1) for each in node.at]
    return size
