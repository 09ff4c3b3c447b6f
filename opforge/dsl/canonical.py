"""What an op computes, as text that bundles find their programs by.

This is part of the bundle format: a change to the text of an op hides its programs in every bundle.
So print a new field of the IR only where it differs from what ops meant before it existed.

Left out are the variant's name, the schedule, and what only the host reads: the defaults and ranges
of parameters, and the parameters that are not used.
"""

import math
from collections.abc import Iterable, Iterator

from opforge.dsl import ir
from opforge.dsl.regions import held_region


def canonical(op: ir.Op) -> str:
    lines = [f"op {op.name}", *(f"param {param.name}" for param in op.params if param.used)]
    lines += _embedding(op) if isinstance(op, ir.Embedding) else _tensor_op(op)
    return "\n".join(lines)


def canonical_schedule(schedule: ir.Schedule) -> str:
    """The values that it allows. It is empty if that is all of them."""
    knobs = [f"{knob} in {sorted(values)}" for knob, values in sorted(schedule.knobs)]
    return "; ".join([*knobs, *(_expr(rule.condition) for rule in schedule.constraints)])


def canonical_key(schedule: ir.Schedule) -> str:
    """The sizes that may choose among those values."""
    return " ".join(f"bucket({size})" if many else size for size, many in sorted(schedule.key))


def _embedding(op: ir.Embedding) -> Iterator[str]:
    yield from (f"table {_storage(op.table)}", f"cache {_storage(op.cache)}")
    yield f"output {op.output.name}" + " pooled" * op.pooled
    yield f"coef {_formula(op.coef)}"
    if op.pooling:
        yield f"pooling {_formula(op.pooling)}"
    if op.upstream:
        yield f"upstream {_formula(op.upstream)}"
    if op.per_table:
        yield f"per table {' '.join(op.per_table)}"
    if op.unscales:
        yield "unscales"
    if optimizer := op.optimizer:
        yield from (f"state {_storage(state)}" for state in optimizer.states)
        for a in optimizer.aggregates:
            yield f"global {a.name} {a.op} {_formula(a.body)} every {_formula(a.period)}"
        if optimizer.read:
            yield f"read {_formula(optimizer.read)}"
        yield from map(_equation, optimizer.equations)


def _tensor_op(op: ir.TensorOp) -> Iterator[str]:
    for word, tensors in (("input", op.inputs), ("output", op.outputs)):
        yield from (f"{word} {t.name}{_indices(t.axes)} {t.dtype.name}" for t in tensors)
    yield from (f"strided {t.name}" for t in op.inputs + op.outputs if t.strided)
    yield from (f"gather {x.tensor.name} {x.source.name} {_expr(x.row)}" for x in op.gathers)
    yield from (f"check {_expr(x.subscript)} {_indices([x.extent])}" for x in op.lookups)
    if op.scatter:
        terms = " ".join(tensor.name for tensor in op.scatter.terms)
        yield f"scatter {terms} to {_indices([op.scatter.rows])} {_expr(op.scatter.row)}"
        yield from (f"then {_equation(equation)}" for equation in op.scatter.equations)
    if not op.products:
        yield f"region {_indices(held_region(op.equations))}"
    else:
        yield f"accumulate {'fast' if op.fast_accumulation else 'precise'}"
        if op.batched:
            yield "batched"
        if op.group_sizes:
            yield f"groups {op.group_sizes.name}" + " offsets" * op.group_sizes.offsets
        for p in op.products:
            scale = f" {_expr(p.block_scale)}" if p.block_scale else ""
            yield f"product {p.name} {p.left} {p.right}{scale}"
    yield from map(_equation, op.equations)


def _storage(storage: ir.Storage) -> str:
    indices = [ir.Index("d", storage.block)] * storage.per_element
    text = f"{storage.name}{_indices(indices)} {storage.dtype.name}"
    text += " stochastic" * storage.stochastic
    return f"{text} from {_formula(storage.initial)}" if storage.initial else text


def _formula(formula: ir.Formula) -> str:
    return f"{{{'; '.join([*map(_equation, formula.equations), _expr(formula.result)])}}}"


def _equation(equation: ir.Equation) -> str:
    return f"{equation.name}{_indices(equation.indices)} = {_expr(equation.expr)}"


def _expr(expr: ir.Expr) -> str:
    if isinstance(expr, ir.Const) and math.isinf(expr.value):
        return f"{expr.value:+}"  # A spec may name a value `inf`.
    if isinstance(expr, ir.Const):
        return repr({"real": float, "int": int, "bool": bool}[expr.kind](expr.value))
    if isinstance(expr, ir.Position):
        return f"(index {_indices([expr.index])})"
    if isinstance(expr, ir.Ref) and expr.at:
        return f"(at {expr.name} {' '.join(map(_expr, expr.at))})"
    if isinstance(expr, ir.Ref):
        return f"{expr.name}{_indices(sorted(expr.varies))}"
    if isinstance(expr, ir.Reduce):
        block = f"/{expr.block}" if expr.block else ""
        return f"({expr.op}:{expr.index}{block} {_expr(expr.body)})"
    args = " ".join(map(_expr, expr.args))
    if isinstance(expr, ir.Extern):
        fn = expr.callee
        return f"(extern {fn.params} {_expr(fn.meaning)} {[b.text for b in fn.bodies]} {args})"
    return f"({expr.function} {args})"


def _indices(indices: Iterable[ir.Index]) -> str:
    parts = [index.name + f"/{index.block}" * (index.block > 1) for index in indices]
    return f"[{','.join(parts)}]" if parts else ""
