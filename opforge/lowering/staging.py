"""Gives each reduction of a GEMM or a quantizer an equation of its own."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace

from opforge.dsl import ir, nodes, regions
from opforge.dsl.neighbours import distances
from opforge.lowering.printer import Intrinsic

_MATRIX = frozenset({ir.M, ir.N})


@dataclass(frozen=True)
class Element(ir.Ref):
    """A use of `tensor` that loads it by itself. Its name is no value's."""

    tensor: ir.Tensor


@dataclass(frozen=True)
class Partner(ir.Call):
    """Its one operand, in the column whose number differs in the bits of `distance`."""

    distance: int


def staged(op: ir.TensorOp) -> tuple[ir.Equation, ...]:
    """In dependency order. Each reduction and `Partner` is an equation, with a dot in its name.

    A reduction's indices tell its regions apart. A quantizer's region may span both indices, and
    its reduction's body is then the inner term.
    """
    named: dict[ir.Expr, str] = {}
    equations: list[ir.Equation] = []
    tensors = {tensor.name: tensor for tensor in op.inputs}

    def hoist(expr: ir.Expr, owner: ir.Equation) -> ir.Expr:
        if isinstance(expr, ir.Call):
            return replace(expr, args=tuple(hoist(arg, owner) for arg in expr.args))
        if isinstance(expr, ir.Ref) and expr.at:
            if expr.name not in tensors:
                return neighbour(expr)
            return _element(expr, tensors[expr.name], (hoist(each, owner) for each in expr.at))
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

    def whole(name: str, expr: ir.Expr) -> ir.Ref:
        if all(equation.name != name for equation in equations):
            equations.append(ir.Equation(name, (ir.M, ir.N), expr, expr.loc))
        return ir.Ref("real", _MATRIX, expr.loc, name)

    def neighbour(ref: ir.Ref) -> ir.Expr:
        """The partner that the column's place in its block calls for."""
        loc, column = ref.loc, ref.at[-1]
        own = whole(f"{ref.name}.own", ir.Ref("real", _MATRIX, loc, ref.name))
        *others, chosen = [
            (
                d,
                whole(f"{ref.name}.xor{d}", Partner("real", _MATRIX, loc, "partner", (own,), d))
                if d
                else own,
            )
            for d in distances(column)
        ]
        result: ir.Expr = chosen[1]
        for distance, partner in others:
            args = (column, nodes.position(ir.N, loc), nodes.const(distance, loc))
            test = Intrinsic("bool", frozenset({ir.N}), loc, "of_apart", args)
            result = nodes.call("if", loc, test, partner, result)
        return replace(result, varies=ref.varies) if others else result

    for equation in op.equations:
        rewritten = replace(equation, expr=hoist(equation.expr, equation))
        equations.append(rewritten)
    return tuple(equations)


def as_elements(expr: ir.Expr, tensors: Mapping[str, ir.Tensor]) -> ir.Expr:
    """Of an expression that reads only these tensors, and indices."""
    if type(expr) is not ir.Ref:
        return nodes.mapped(expr, lambda each: as_elements(each, tensors))
    tensor = tensors[expr.name]
    own = expr.at or [nodes.position(index, expr.loc) for index in tensor.indices]
    return _element(expr, tensor, (as_elements(each, tensors) for each in own))


def _element(ref: ir.Ref, tensor: ir.Tensor, at: Iterable[ir.Expr]) -> Element:
    return Element(ref.kind, ref.varies, ref.loc, f"{ref.name}[]", tensor, at=tuple(at))


def looked_up(exprs: Iterable[ir.Expr]) -> list[ir.Tensor]:
    found = (node for expr in exprs for node in ir.walk(expr) if isinstance(node, Element))
    return list(dict.fromkeys(node.tensor for node in found))


def reduces(equation: ir.Equation) -> bool:
    return isinstance(equation.expr, ir.Reduce)


def cell(varies: Collection[ir.Index]) -> tuple[ir.Index, ...]:
    """The coarsest indices that tell apart all values of something."""
    blocks = ir.blocks_of(varies)
    return tuple(ir.Index(axis, blocks[axis]) for axis in "mn" if axis in blocks)
