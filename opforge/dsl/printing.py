"""The IR as text, close to the notation of a spec."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from opforge.dsl import ir
from opforge.dsl.ir import Expr

_LEVELS = (
    ("if",),
    ("or",),
    ("and",),
    ("not",),
    ("==", "!=", "<", "<=", ">", ">="),
    ("+", "-"),
    ("*", "/", "//", "%"),
    ("negate",),
    ("^",),
)
_LEVEL = {name: level for level, names in enumerate(_LEVELS) for name in names}


def format_op(op: ir.Op) -> str:
    body = _embedding(op) if isinstance(op, ir.Embedding) else _tensor_op(op)
    lines = [
        *(f"variant {name} = {value}" for name, value in op.variant.values),
        *(f"# {reason}" for reason in op.variant.reasons),
        *map(_param, op.params),
        *map(_constraint, op.constraints),
        *body,
        *_schedule(op.schedule),
    ]
    return "\n".join(format_block(f"{op.family} {op.name}", lines)) + "\n"


def format_expr(expr: Expr, floor: int = 0) -> str:
    """In brackets if it binds more loosely than the level `floor`."""
    text, level = _expr(expr)
    return f"({text})" if level < floor else text


def _expr(expr: Expr) -> tuple[str, int]:
    atom = len(_LEVELS)
    if isinstance(expr, ir.Const):
        return repr(expr.value).lower(), _LEVEL["negate"] if expr.value < 0 else atom
    if isinstance(expr, ir.Position):
        return _index(expr.index), _LEVEL["//"] if expr.index.block > 1 else atom
    if isinstance(expr, ir.Ref) and expr.at:
        return f"{expr.name}[{', '.join(map(format_expr, expr.at))}]", atom
    if isinstance(expr, ir.Ref):
        return format_indexed(expr.name, ir.ordered(expr.varies)), atom
    if isinstance(expr, ir.Reduce):
        block = f" per {expr.block}" if expr.block else ""
        return f"{expr.op}({expr.index}{block}: {format_expr(expr.body)})", atom
    name, args = expr.function, expr.args
    if isinstance(expr, ir.Extern):
        name = expr.callee.name
    elif name.startswith("cast "):
        return f"cast({format_expr(args[0])}, {name.removeprefix('cast ')})", atom
    elif (name, expr.kind) == ("//", "real"):
        return f"floor({format_expr(replace(expr, function='/'))})", atom
    if name not in _LEVEL or isinstance(expr, ir.Extern):
        return f"{name}({', '.join(map(format_expr, args))})", atom
    level = _LEVEL[name]
    if name == "if":
        condition, then = (format_expr(arg, 1) for arg in args[:2])
        return f"if {condition} then {then} else {format_expr(args[2])}", level
    if len(args) == 1:
        return ("not " if name == "not" else "-") + format_expr(args[0], level + 1), level
    if name == "^":
        return f"{format_expr(args[0], atom)}^{format_expr(args[1], level)}", level
    return f"{format_expr(args[0], level)} {name} {format_expr(args[1], level + 1)}", level


def _index(index: ir.Index) -> str:
    return index.name if index.block == 1 else f"{index.name} // {index.block}"


def format_indexed(name: str, indices: Iterable[ir.Index]) -> str:
    parts = list(map(_index, indices))
    return f"{name}[{', '.join(parts)}]" if parts else name


def format_block(header: str, lines: Iterable[str]) -> list[str]:
    return [f"{header} {{", *(f"  {line}" for line in lines), "}"]


def _param(param: ir.Param) -> str:
    default = "" if param.default is None else f" = {param.default!r}"
    return f"param {param.name}{default}" + ("" if param.used else "  # unused")


def format_equations(equations: Iterable[ir.Equation]) -> Iterator[str]:
    return (f"{format_indexed(e.name, e.indices)} = {format_expr(e.expr)}" for e in equations)


def _formula(start: str, formula: ir.Formula) -> list[str]:
    line = f"{start} {format_expr(formula.result)}"
    return (
        format_block(f"{line} where", format_equations(formula.equations))
        if formula.equations
        else [line]
    )


def _storage(storage: ir.Storage) -> str:
    name = format_indexed(storage.name, storage.indices)
    return f"{name}: {storage.dtype}" + " round stochastic" * storage.stochastic


def _embedding(op: ir.Embedding) -> Iterator[str]:
    yield f"table {_storage(op.table)}" + f" cached {op.cache.dtype}" * (op.cache != op.table)
    yield f"output: {op.output}"
    yield f"pooled = {str(op.pooled).lower()}"
    yield from _formula("y[d] =", op.pooling) if op.pooling else _formula("coef =", op.coef)
    if op.upstream:
        yield from _formula("dy'[d] =", op.upstream)
    if op.optimizer:
        yield from format_block(f"update {op.optimizer.name}", _optimizer(op.optimizer))


def _optimizer(optimizer: ir.Optimizer) -> Iterator[str]:
    for state in optimizer.states:
        start = f"state {_storage(state)}"
        yield from _formula(f"{start} =", state.initial) if state.initial else [start]
    for aggregate in optimizer.aggregates:
        yield from _formula(
            f"global {aggregate.name} = {aggregate.op} over rows of", aggregate.body
        )
        yield from (f"  {line}" for line in _formula("every", aggregate.period))
    if optimizer.read:
        yield from _formula("read", optimizer.read)
    yield from format_equations(optimizer.equations)


def _tensor_op(op: ir.TensorOp) -> Iterator[str]:
    for word, tensors in (("input", op.inputs), ("output", op.outputs)):
        yield from (f"{word} {_declared(t)}: {t.dtype}" for t in tensors)
    for gather in op.gathers:
        rest = "".join(f", {_index(index)}" for index in gather.source.indices[1:])
        source = f"{gather.source.name}[{format_expr(gather.row)}{rest}]"
        yield f"gather {_declared(gather.tensor)} = {source}"
    if op.products:
        yield from _products(op)
    yield from format_equations(op.equations)
    if scatter := op.scatter:
        names = ", ".join(tensor.name for tensor in scatter.terms)
        head = f"scatter {names} to {scatter.rows.name} = {format_expr(scatter.row)}"
        yield from format_block(head, format_equations(scatter.equations))


def _declared(tensor: ir.Tensor) -> str:
    return f"{tensor.name}[g + 1]" if tensor.offsets else format_indexed(tensor.name, tensor.axes)


def _products(op: ir.TensorOp) -> Iterator[str]:
    yield f"accumulate {'fast' if op.fast_accumulation else 'precise'}"
    if op.group_sizes:
        yield f"group m by {op.group_sizes.name}"
    for p in op.products:
        scale = f" * {format_expr(p.block_scale, _LEVEL['negate'])}" if p.block_scale else ""
        yield f"product {p.name}[m, n] = sum(k: {p.left}[m, k] * {p.right}[n, k]{scale})"


def _constraint(constraint: ir.Constraint) -> str:
    return f'require {format_expr(constraint.condition)} because "{constraint.reason}"'


def format_key(schedule: ir.Schedule) -> str:
    sizes = (f"bucket({size})" if bucketed else size for size, bucketed in schedule.key)
    return f"key {', '.join(sizes)}"


def _schedule(schedule: ir.Schedule) -> list[str]:
    lines = [f"tune {knob} in {{{', '.join(map(str, values))}}}" for knob, values in schedule.knobs]
    lines += map(_constraint, schedule.constraints)
    if schedule.key:
        lines.append(format_key(schedule))
    return format_block("schedule", lines) if lines else []
