"""Finds which of a spec's index names are m, n, k and g."""

from collections.abc import Iterator

from opforge.dsl import syntax
from opforge.dsl.blocks import Body
from opforge.dsl.diagnostics import Problem

SHAPES = {
    "gemm": "declare `input a[m, k], b[n, k]: e4m3` and `output y[m, n]: bf16`",
    "quantizer": "declare `input x[m, n]: bf16` and `output q[m, n]: e4m3`",
}


def roles_of(body: Body, grouping: syntax.Group | None) -> dict[str, str] | None:
    """By the spec's names, in that order. It gives None once it has reported an error."""
    inputs = [target for statement in body.all(syntax.Input) for target in statement.targets]
    outputs = [target for statement in body.all(syntax.Output) for target in statement.targets]
    with body.report.catching():
        if body.block.keyword == "quantizer":
            leading, names, needs = None, _matrix_names(inputs), "a matrix as input"
        else:
            leading = _leading_index(inputs, outputs, grouping)
            names = _product_names(body, inputs, outputs, leading)
            needs = "two operands that share one index"
        if names is None:
            if body.intact:
                cause = f"`{body.block.name}` needs {needs}"
                body.report.add(body.block.loc, cause, SHAPES[body.block.keyword])
            return None
        if grouping and grouping.index.text != names[0]:
            fix = f"write `group {names[0]} by {grouping.sizes.text}`"
            raise Problem(grouping.loc, "groups are runs of the output's rows", fix)
        return dict(zip(names, "mnk", strict=False)) | ({leading: "g"} if leading else {})
    return None


def _nodes(body: Body) -> Iterator[syntax.Expr]:
    return (node for each in body.all(syntax.Equation) for node, _ in syntax.walk(each.value))


def _matrix_names(inputs: list[syntax.Name]) -> tuple[str, ...] | None:
    matrices = (
        tuple(subscript.name for subscript in target.subscripts)
        for target in inputs
        if [subscript.block for subscript in target.subscripts] == [1, 1]
    )
    return next((pair for pair in matrices if pair[0] != pair[1]), None)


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


def _product_names(
    body: Body, inputs: list[syntax.Name], outputs: list[syntax.Name], leading: str | None
) -> tuple[str, ...] | None:
    """k is the summed index along which matrices with different rows are read."""
    summed = {node.index.text for node in _nodes(body) if isinstance(node, syntax.Reduction)}
    rows: dict[str, set[str]] = {}  # For an index, the first ones of the matrices that end in it.
    for node in _nodes(body):
        match node:
            case syntax.Name(subscripts=(*_, first, last)) if first.name != leading:
                rows.setdefault(last.name, set()).add(first.name)
    shapes = [[s.name for s in t.subscripts if s.name != leading] for t in outputs + inputs]
    pairs = [shape for shape in shapes if len(shape) == 2]
    in_outputs = {s.name for target in outputs for s in target.subscripts}
    names = list(dict.fromkeys(name for pair in pairs for name in pair))
    if len(names) < 3:
        return None
    k = max(
        [name for name in names if name not in in_outputs] or names,
        key=lambda name: (
            name in summed and len(rows.get(name, ())) > 1,
            sum(pair[1] == name for pair in pairs),
        ),
    )
    return (*[name for name in names if name != k][:2], k)
