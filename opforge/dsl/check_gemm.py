"""Checks a `gemm` block. `products.py` checks the sums over k, for each variant."""

from opforge.dsl import checked, syntax
from opforge.dsl.blocks import Body
from opforge.dsl.check_tensors import check_tensors, is_float
from opforge.dsl.diagnostics import Problem
from opforge.dsl.dtypes import I32, I64
from opforge.dsl.ir import G, Index

K_BLOCK = 128
_M, _N, _K = Index("m"), Index("n"), Index("k")
_SHAPE = "declare `input a[m, k], b[n, k]: e4m3` and `output y[m, n]: bf16`"


def check_gemm(body: Body) -> checked.Gemm | None:
    if not body.within_limits():
        return None
    params, axes = body.params(), body.axes()
    interface = body.interface(params, axes)
    grouping = body.one(syntax.Group)
    if (roles := _roles(body, grouping)) is None:
        return None
    body.scope.roles, body.scope.grouped = roles, grouping is not None
    inputs, outputs, equations = check_tensors(body, _tensor)
    accumulate = body.one(syntax.Accumulate)
    fast = body.switch(accumulate.mode if accumulate else None, "fast", "precise", default=False)
    fast_math = body.fast_math()
    if not outputs and body.ok:
        body.report.add(body.block.loc, f"`{body.block.name}` has no output", _SHAPE)
    if not body.ok:
        return None
    names, sizes = tuple(roles)[:3], grouping.sizes.text if grouping else None
    return checked.Gemm(
        body.block.name,
        interface,
        names,
        inputs,
        outputs,
        equations,
        fast,
        sizes,
        fast_math=fast_math,
    )


def _roles(body: Body, grouping: syntax.Group | None) -> dict[str, str] | None:
    """The spec's names for m, n, k and, if it has one, g."""
    inputs = [target for statement in body.all(syntax.Input) for target in statement.targets]
    outputs = [target for statement in body.all(syntax.Output) for target in statement.targets]
    with body.report.catching():
        leading = _leading_index(inputs, outputs, grouping)
        if (names := _index_names(body, inputs, outputs, leading)) is None:
            return None
        if grouping and grouping.index.text != names[0]:
            fix = f"write `group {names[0]} by {grouping.sizes.text}`"
            raise Problem(grouping.loc, "groups are runs of the output's rows", fix)
        return dict(zip(names, "mnk", strict=True)) | ({leading: "g"} if leading else {})
    return None


def _leading_index(
    inputs: list[syntax.Name], outputs: list[syntax.Name], grouping: syntax.Group | None
) -> str | None:
    for target in inputs + outputs:
        if len(target.subscripts) > 3:
            cause = "a tensor has at most three indices"
            raise Problem(target.subscripts[3].loc, cause, "merge the batch's indices into one")
    if grouping is None:
        stacks = (target for target in outputs + inputs if len(target.subscripts) == 3)
        return next((target.subscripts[0].name for target in stacks), None)
    name = grouping.sizes.text
    for target in inputs:
        if target.text == name and len(target.subscripts) == 1:
            return target.subscripts[0].name
    cause = f"`{name}` is not an input with one index"
    raise Problem(grouping.sizes.loc, cause, f"declare `input {name}[g]: i32`")


def _index_names(
    body: Body, inputs: list[syntax.Name], outputs: list[syntax.Name], leading: str | None
) -> tuple[str, ...] | None:
    """What the spec calls m, n and k."""
    summed = [
        node.index.text
        for equation in body.all(syntax.Equation)
        for node, _ in syntax.walk(equation.value)
        if isinstance(node, syntax.Reduction)
    ]
    shapes = [[s.name for s in t.subscripts if s.name != leading] for t in outputs + inputs]
    pairs = [shape for shape in shapes if len(shape) == 2]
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
        out = isinstance(statement, syntax.Output)
        _check_stacking(body, target, indices, out)
        _check_layout(body, target, indices, out)
        if any(grouping.sizes.text == target.text for grouping in body.all(syntax.Group)):
            cause, fix = "group sizes cannot be", "use i32 or i64"
            use = body.type_use(statement.dtype, lambda dtype: dtype in (I32, I64), cause, fix)
        elif _K in indices:
            cause, fix = "an operand is FP8, not", "use e4m3 or e5m2, and declare scales apart"
            use = body.type_use(statement.dtype, lambda dtype: dtype.is_fp8, cause, fix)
        else:
            cause, fix = "a GEMM's tensor cannot be", "use f32, f16, bf16 or an FP8 dtype"
            use = body.type_use(statement.dtype, is_float, cause, fix)
        return checked.Tensor(target.text, indices, use) if use else None
    return None


def _check_stacking(body: Body, target: syntax.Name, indices: tuple[Index, ...], out: bool) -> None:
    scope, plain = body.scope, [index for index in indices if index != G]
    if len(plain) > 2:
        cause = "a tensor has at most two indices besides that of its batch or group"
        raise Problem(target.loc, cause, "remove one")
    if not scope.grouped:
        if out and G not in indices and "g" in (scope.roles or {}).values():
            fix = f"write `{scope.spell(target.text, (G, *plain))}`"
            raise Problem(target.loc, "each matrix of a batched GEMM has its own outputs", fix)
    elif G in indices and _M in indices:
        fix = f"write `{scope.spell(target.text, plain)}`"
        raise Problem(target.loc, "a row already belongs to one group", fix)
    elif out and _M not in indices:
        fix = f"write `{scope.spell(target.text, (_M, _N))}`"
        raise Problem(target.loc, "an output of a grouped GEMM has a value for each row", fix)


def _check_layout(body: Body, target: syntax.Name, indices: tuple[Index, ...], out: bool) -> None:
    lead = (G,) * (G in indices)
    indices, subscripts = indices[len(lead) :], target.subscripts[len(lead) :]
    roles = [index.name for index in indices]

    def spell(name: str, shape: tuple[Index, ...]) -> str:
        return body.scope.spell(name, lead + shape)

    if out and ("k" in roles or roles != sorted(roles)):
        cause = "an output is indexed by the operands' rows, in the order of the first output"
        raise Problem(target.loc, cause, f"write `{spell(target.text, (_M, _N))}`")
    if _K in indices and indices not in ((_M, _K), (_N, _K)):
        cause = "only the two operands vary with every element of the sum, along their last index"
        shapes = [spell(target.text, shape) for shape in ((_M, _K), (_N, _K))]
        scale = spell(target.text, (_M, Index("k", K_BLOCK)))
        raise Problem(target.loc, cause, f"write `{'` or `'.join(shapes)}`; a scale is `{scale}`")
    for subscript, index in zip(subscripts, indices, strict=True):
        if index.name == "k" and index.block > 1 and index.block % K_BLOCK:
            cause = f"a block of `{subscript.name}` is a multiple of {K_BLOCK}"
            raise Problem(subscript.loc, cause, f"write `{subscript.name} // {K_BLOCK}`")
