"""Checks a `gemm` block. `products.py` checks the sums over k, for each variant."""

from opforge.dsl import checked, syntax
from opforge.dsl.blocks import Body
from opforge.dsl.check_tensors import check_tensors, is_float
from opforge.dsl.diagnostics import Problem
from opforge.dsl.ir import Index

K_BLOCK = 128
_M, _N, _K = Index("m"), Index("n"), Index("k")
_SHAPE = "declare `input a[m, k], b[n, k]: e4m3` and `output y[m, n]: bf16`"


def check_gemm(body: Body) -> checked.Gemm | None:
    if not body.within_limits():
        return None
    params, axes = body.params(), body.axes()
    interface = checked.Interface(params, axes, body.rules())
    if (names := _index_names(body)) is None:
        return None
    body.scope.roles = dict(zip(names, "mnk", strict=True))
    inputs, outputs, equations = check_tensors(body, _tensor)
    accumulate = body.one(syntax.Accumulate)
    fast = body.switch(accumulate.mode if accumulate else None, "fast", "precise")
    if not outputs and body.ok:
        body.report.add(body.block.loc, f"`{body.block.name}` has no output", _SHAPE)
    if not body.ok:
        return None
    return checked.Gemm(body.block.name, interface, names, inputs, outputs, equations, fast)


def _index_names(body: Body) -> tuple[str, ...] | None:
    """What the spec calls m, n and k."""
    inputs = [target for statement in body.all(syntax.Input) for target in statement.targets]
    outputs = [target for statement in body.all(syntax.Output) for target in statement.targets]
    for target in inputs + outputs:
        if len(target.subscripts) > 2:
            cause = "a tensor has at most two indices: batched GEMM is not supported"
            body.report.add(target.subscripts[2].loc, cause, "call the op once for each batch")
            return None
    summed = [
        node.index.text
        for equation in body.all(syntax.Equation)
        for node, _ in syntax.walk(equation.value)
        if isinstance(node, syntax.Reduction)
    ]
    pairs = [[s.name for s in t.subscripts] for t in outputs + inputs if len(t.subscripts) == 2]
    in_outputs = {s.name for target in outputs for s in target.subscripts}
    names = list(dict.fromkeys(name for pair in pairs for name in pair))
    inner = [name for name in names if name not in in_outputs] or names
    if len(names) >= 3:
        # k is the index that most inputs end in; a tie goes to one that is summed over.
        k = max(inner, key=lambda name: (sum(p[1] == name for p in pairs), name in summed))
        return (*[name for name in names if name != k][:2], k)
    if body.intact:
        cause = f"`{body.block.name}` needs two operands that share one index"
        body.report.add(body.block.loc, cause, _SHAPE)
    return None


def _tensor(
    body: Body, target: syntax.Name, statement: syntax.Input | syntax.Output
) -> checked.Tensor | None:
    with body.report.catching():
        indices = body.scope.indices(target)
        _check_layout(body, target, indices, isinstance(statement, syntax.Output))
        if _K in indices:
            cause, fix = "an operand is FP8, not", "use e4m3 or e5m2, and declare scales apart"
            use = body.type_use(statement.dtype, lambda dtype: dtype.is_fp8, cause, fix)
        else:
            cause, fix = "a GEMM's tensor cannot be", "use f32, f16, bf16 or an FP8 dtype"
            use = body.type_use(statement.dtype, is_float, cause, fix)
        return checked.Tensor(target.text, indices, use) if use else None
    return None


def _check_layout(body: Body, target: syntax.Name, indices: tuple[Index, ...], out: bool) -> None:
    spell, roles = body.scope.spell, [index.name for index in indices]
    if out and ("k" in roles or roles != sorted(roles)):
        cause = "an output is indexed by the operands' rows, in the order of the first output"
        raise Problem(target.loc, cause, f"write `{spell(target.text, (_M, _N))}`")
    if _K in indices and indices not in ((_M, _K), (_N, _K)):
        cause = "only the two operands vary with every element of the sum, along their last index"
        shapes = [spell(target.text, shape) for shape in ((_M, _K), (_N, _K))]
        scale = spell(target.text, (_M, Index("k", K_BLOCK)))
        raise Problem(target.loc, cause, f"write `{'` or `'.join(shapes)}`; a scale is `{scale}`")
    for subscript, index in zip(target.subscripts, indices, strict=True):
        if index.name == "k" and index.block > 1 and index.block % K_BLOCK:
            cause = f"a block of `{subscript.name}` is a multiple of {K_BLOCK}"
            raise Problem(subscript.loc, cause, f"write `{subscript.name} // {K_BLOCK}`")
