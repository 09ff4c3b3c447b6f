"""Checks a `quantizer` block. `regions.py` checks its reductions, for each variant."""

from opforge.dsl import checked, syntax
from opforge.dsl.blocks import Body
from opforge.dsl.check_tensors import check_tensors, is_float
from opforge.dsl.diagnostics import Problem
from opforge.dsl.ir import M, N

_SHAPE = "declare `input x[m, n]: bf16` and `output q[m, n]: e4m3`"


def check_quantizer(body: Body) -> checked.Quantizer | None:
    if not body.within_limits():
        return None
    interface = body.interface(body.params(), body.axes())
    matrices = (
        [subscript.name for subscript in target.subscripts]
        for statement in body.all(syntax.Input)
        for target in statement.targets
        if [subscript.block for subscript in target.subscripts] == [1, 1]
    )
    if (names := next((pair for pair in matrices if pair[0] != pair[1]), None)) is None:
        if body.intact:
            body.report.add(body.block.loc, f"`{body.block.name}` needs a matrix as input", _SHAPE)
        return None
    body.scope.roles = dict(zip(names, "mn", strict=True))
    inputs, outputs, equations = check_tensors(body, _tensor)
    fast_math = body.fast_math()
    if not outputs and body.ok:
        body.report.add(body.block.loc, f"`{body.block.name}` has no output", _SHAPE)
    if not body.ok:
        return None
    return checked.Quantizer(
        body.block.name, interface, inputs, outputs, equations, fast_math=fast_math
    )


def _tensor(
    body: Body, target: syntax.Name, statement: syntax.Input | syntax.Output
) -> checked.Tensor | None:
    with body.report.catching():
        if (indices := body.scope.indices(target)) == (N, M):
            fix = f"write `{body.scope.spell(target.text, (M, N))}`"
            raise Problem(target.loc, "a quantizer cannot transpose a matrix", fix)
        cause, fix = "a quantizer's tensor cannot be", "use f32, f16, bf16 or an FP8 dtype"
        use = body.type_use(statement.dtype, is_float, cause, fix)
        return checked.Tensor(target.text, indices, use) if use else None
    return None
