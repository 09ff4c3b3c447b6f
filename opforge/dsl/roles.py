"""Finds which of a spec's index names are m, n, k, g and further extents."""

from collections.abc import Collection, Iterator
from dataclasses import replace

from opforge.dsl import syntax
from opforge.dsl.blocks import Body
from opforge.dsl.diagnostics import Problem
from opforge.dsl.ir import EXTENTS

SHAPES = {
    "gemm": "declare `input a[m, k], b[n, k]: e4m3` and `output y[m, n]: bf16`",
    "quantizer": "declare `input x[m, n]: bf16` and `output q[m, n]: e4m3`",
}


def roles_of(body: Body, grouping: syntax.Group | None) -> dict[str, str] | None:
    """By the spec's names, in that order. It gives None once it has reported an error."""
    inputs = [
        plain_declaration(target, grouping)
        for statement in body.all(syntax.Input)
        for target in statement.targets
    ]
    outputs = [target for statement in body.all(syntax.Output) for target in statement.targets]
    with body.report.catching():
        for target in inputs + outputs:
            for computed in (subscript for subscript in target.subscripts if subscript.value):
                cause = "a declaration has only names of indices, or a name `//` a whole number"
                raise Problem(computed.loc, cause, "compute subscripts where the tensor is read")
        scattered = scatters_of(body).values()
        if body.block.keyword == "quantizer":
            looked_up = _looked_up(body)
            plain = [target for target in inputs if target.text not in looked_up]
            lefts = [equation.target for equation in body.all(syntax.Equation)]
            names = _matrix_names(
                [*plain, *(outputs + inputs + lefts if looked_up else ())], scattered
            )
            leading, needs = None, "a matrix as input"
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
        roles = dict(zip(names, "mnk", strict=False)) | ({leading: "g"} if leading else {})
        return roles | _extents(body, inputs + outputs, roles)
    return None


def plain_declaration(target: syntax.Name, grouping: syntax.Group | None) -> syntax.Name:
    """The offsets of groups are declared with `g + 1`, and are read with `g`."""
    match target.subscripts:
        case (
            syntax.Subscript(
                value=syntax.Apply(_, "+", (syntax.Name(loc, name, ()), syntax.Number(_, 1)))
            ),
        ) if grouping and grouping.sizes.text == target.text:
            return replace(target, subscripts=(syntax.Subscript(loc, name, 1),))
    return target


def scatters_of(body: Body) -> dict[str, str]:
    """For each equation with a computed row on its left, the index that its rows are read by."""
    outputs = [target for statement in body.all(syntax.Output) for target in statement.targets]
    found = {}
    for left in (equation.target for equation in body.all(syntax.Equation)):
        if left.subscripts and left.subscripts[0].value:
            uses = (x for x in (*outputs, *_nodes(body)) if isinstance(x, syntax.Name))
            rows = (x.subscripts[0].name for x in uses if x.text == left.text and x.subscripts)
            found[left.text] = next(filter(None, rows), "")
    return found


def _nodes(body: Body) -> Iterator[syntax.Expr]:
    return (node for each in body.all(syntax.Equation) for node, _ in syntax.walk(each.value))


def _repeating(body: Body) -> list[syntax.Name]:
    """Uses such as `a[m // 8, k]`, of an input whose rows have an index that no equation has."""
    uses = [node for node in _nodes(body) if isinstance(node, syntax.Name) and node.subscripts]
    plain = {subscript.name for use in uses for subscript in use.subscripts}
    inputs = (target for statement in body.all(syntax.Input) for target in statement.targets)
    firsts = {target.text: first for target in inputs for first in target.subscripts[:1]}
    further = {
        name for name, first in firsts.items() if first.name not in plain and first.block == 1
    }
    return [use for use in uses if use.text in further and use.subscripts[0].block > 1]


def _looked_up(body: Body) -> set[str]:
    """The names that are read through a computed subscript, and all that those read."""
    names = (node for node in _nodes(body) if isinstance(node, syntax.Name))
    found = {name.text for name in names if any(each.value for each in name.subscripts)}
    found |= {name.text for name in _repeating(body)}
    definitions = {each.target.text: each.value for each in body.all(syntax.Equation)}
    waiting = list(found)
    while waiting:
        for node, _ in syntax.walk(value) if (value := definitions.get(waiting.pop())) else ():
            if isinstance(node, syntax.Name) and node.text not in found:
                found.add(node.text)
                waiting.append(node.text)
    return found


def _extents(body: Body, declared: list[syntax.Name], roles: dict[str, str]) -> dict[str, str]:
    """The further indices of what is looked up or scattered. Each keeps its name, if it can."""
    looked_up = _looked_up(body)
    names = [s.name for target in declared if target.text in looked_up for s in target.subscripts]
    names += filter(None, scatters_of(body).values())
    further = [name for name in dict.fromkeys(names) if name not in roles]
    if len(further) > len(EXTENTS):
        cause = f"`{body.block.name}` looks up more than {len(EXTENTS)} further indices"
        raise Problem(body.block.loc, cause, "give tensors of one size the same index")
    free = (role for role in EXTENTS if role not in further)
    return {name: name if name in EXTENTS else next(free) for name in further}


def _matrix_names(targets: list[syntax.Name], scattered: Collection[str]) -> tuple[str, ...] | None:
    matrices = (
        tuple(_index_in(subscript) for subscript in target.subscripts)
        for target in targets
        if [subscript.block for subscript in target.subscripts] == [1, 1]
    )
    usable = (x for x in matrices if all(x) and x[0] != x[1] and x[0] not in scattered)
    return next(usable, None)


def _index_in(subscript: syntax.Subscript) -> str:
    """Its own index, or that of the tensor that it is computed from: `m`, in `token[m] // 2`."""
    if subscript.value is None:
        return subscript.name
    names = [x for x, _ in syntax.walk(subscript.value) if isinstance(x, syntax.Name)]
    inner = (each.name for name in names for each in name.subscripts if each.name)
    return next(inner, names[0].text if names else "")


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
    scatters = scatters_of(body)
    summed = {node.index.text for node in _nodes(body) if isinstance(node, syntax.Reduction)}
    rows: dict[str, set[str]] = {}  # For an index, the first ones of the matrices that end in it.
    computed = {
        _index_in(equation.target.subscripts[0])
        for equation in body.all(syntax.Equation)
        if equation.target.text in scatters
    }
    for node in _nodes(body):
        match node:
            case syntax.Name(subscripts=(*_, first, last)) if first.name != leading:
                rows.setdefault(last.name, set()).add(_index_in(first))
                computed |= {_index_in(first)} if first.value else set()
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
    computed |= {use.subscripts[0].name for use in _repeating(body)}
    if not computed:
        return (*[name for name in names if name != k][:2], k)
    # An operand's rows are known by how it is read. An output ends in n, and computed rows are m.
    columns = {shape[1] for shape in shapes[: len(outputs)] if len(shape) == 2}
    looked_up, lefts = _looked_up(body), [each.target for each in body.all(syntax.Equation)]
    tables = {x.subscripts[0].name for x in lefts if x.text in looked_up and len(x.subscripts) == 2}
    sides = [name for name in dict.fromkeys([*names, *sorted(computed)]) if name in rows.get(k, ())]
    sides = [name for name in sides if name not in (leading, k)]
    if len(sides) > 2:  # An equation such as `rows[t, k]` is itself gathered from.
        sides = [name for name in sides if name in computed or name not in tables]
    sides.sort(key=lambda name: (name in columns, name not in computed))
    return (*sides[:2], k) if len(sides) > 1 else None
