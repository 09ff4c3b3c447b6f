"""Gives each reduction of a GEMM or a quantizer an equation of its own."""

import math
from collections.abc import Collection
from dataclasses import replace

from opforge.dsl import ir, regions


def staged(op: ir.TensorOp) -> tuple[ir.Equation, ...]:
    """In dependency order. A reduction's indices tell its regions apart, and its name has a dot.

    A quantizer's region may span both indices, and its reduction's body is then the inner term.
    """
    named: dict[ir.Reduce, str] = {}
    equations: list[ir.Equation] = []

    def hoist(expr: ir.Expr, owner: ir.Equation) -> ir.Expr:
        if isinstance(expr, ir.Call):
            return replace(expr, args=tuple(hoist(arg, owner) for arg in expr.args))
        if not isinstance(expr, ir.Reduce):
            return expr
        if expr not in named:
            # What differs between groups differs between rows.
            varies = expr.varies | {ir.M} if op.group_sizes else expr.varies
            region, term = (cell(varies), expr.body) if op.products else regions.flatten(expr)
            flat = replace(expr, varies=varies, body=hoist(term, owner))
            name = f"{owner.name}.{expr.op}"
            named[expr] = f"{name}{len(named)}" if name in named.values() else name
            equations.append(ir.Equation(named[expr], region, flat, owner.loc))
        return ir.Ref(expr.kind, expr.varies, expr.loc, named[expr])

    for equation in op.equations:
        rewritten = replace(equation, expr=hoist(equation.expr, equation))
        equations.append(rewritten)
    return tuple(equations)


def reduces(equation: ir.Equation) -> bool:
    return isinstance(equation.expr, ir.Reduce)


def cell(varies: Collection[ir.Index]) -> tuple[ir.Index, ...]:
    """The coarsest indices that tell apart all values of something."""
    return tuple(
        ir.Index(axis, math.gcd(*blocks))
        for axis in "mn"
        if (blocks := [index.block for index in varies if index.name == axis])
    )
