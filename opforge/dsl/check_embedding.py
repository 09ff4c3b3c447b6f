"""Checks an `embedding` block, and joins it to its optimizer."""

from dataclasses import replace

from opforge.dsl import advice, checked, ir, nodes, syntax
from opforge.dsl.blocks import Body
from opforge.dsl.check_optimizer import BUILT_IN_INPUTS
from opforge.dsl.diagnostics import Report, closest, place
from opforge.dsl.ir import D, Equation, J, Loc
from opforge.dsl.scopes import Symbol

_USE_OUTPUT = "give the output an equation in place of `coef`, as in `y[d] = max(j: w[j, d])`"
_LIKE_TABLE = "like_table"
_TARGETS = {
    "coef": Symbol("weight of a lookup", "real"),
    "pooled": Symbol("pooling switch", "bool"),
    "dy'": Symbol("transformed gradient", "real", (D,)),
}


def check_embedding(body: Body) -> checked.Embedding | None:
    if not body.within_limits():
        return None
    scope, pooling, targets = body.scope, _output_name(body), dict(_TARGETS)
    if pooling:
        columns = (s.name for table in body.all(syntax.Table) for s in table.target.subscripts)
        scope.column = next(columns, "d")
        scope.built_in = {"dim": (ir.Ref("int", nodes.NOWHERE, body.block.loc, ir.DIM),)}
        del targets["coef"]
        targets[pooling] = Symbol("output", "real", (D,))
    else:
        scope.no_reductions = ("only the equation of the output can hold a reduction", _USE_OUTPUT)
    scope.symbols["sample_weight"] = Symbol("input", "real", (J,) if pooling else ())
    scope.symbols["bag_len"] = Symbol("input", "int")
    scope.symbols["dy"] = Symbol("gradient", "real", (D,))
    params, axes = body.params((*BUILT_IN_INPUTS, *_TARGETS)), body.axes()
    for axis in (axis for axis in axes if axis.name in _TARGETS):
        fix = f"rename the variant, and use it in `{axis.name} = ...`"
        body.report.add(axis.loc, f"`{axis.name}` is set by an equation", fix)
    optimizer = _optimizer(body)
    own = _defined(body) | set(scope.symbols)
    for axis in optimizer.interface.axes if optimizer else ():
        if axis.name not in own:
            scope.axes.setdefault(axis.name, axis)
    statement = body.one(syntax.Table)
    table, output = _table(body, statement), _output(body)
    cache = _cache(body, statement.cached) if statement and statement.cached else None
    equations = body.equations(targets, "only `dy'` has one here: drop the prime")
    name = statement.target.text if statement else "w"
    _check_uses(body, equations, {param.name for param in params}, pooling, name)
    interface, fast_math = body.interface(params, axes), body.fast_math()
    if optimizer:
        _check_clashes(interface, optimizer, body.report, alone=False)
        interface = _join(interface, optimizer.interface)
    if not body.ok or table is None:
        return None
    parts = table, cache, output, equations, optimizer
    return checked.Embedding(
        body.block.name, interface, *parts, fast_math=fast_math, pooling=pooling, rows=name
    )


def _output_name(body: Body) -> str | None:
    """If it has an equation. Unless `output` names it, it is a `y` that nothing else uses."""
    named = [target.text for output in body.all(syntax.Output) for target in output.targets]
    name = named[0] if named else "y" if "y" not in _mentioned(body) else None
    return name if name in _defined(body) - set(_TARGETS) else None


def _defined(body: Body) -> set[str]:
    return {equation.target.text for equation in body.all(syntax.Equation)}


def _mentioned(body: Body) -> set[str]:
    found = (node for each in body.all(syntax.Equation) for node, _ in syntax.walk(each.value))
    return {node.text for node in found if isinstance(node, syntax.Name)}


def on_standard_tables(
    optimizer: checked.Optimizer, tables: checked.Embedding, report: Report
) -> checked.Embedding:
    """The op of an optimizer that no embedding uses."""
    if tables.cache and tables.cache.axis in _places(optimizer.interface):
        tables = _without_axis(tables, tables.cache.axis, optimizer.interface)
    _check_clashes(tables.interface, optimizer, report, alone=True)
    interface = _join(tables.interface, optimizer.interface)
    return replace(tables, name=optimizer.name, interface=interface, optimizer=optimizer)


def _without_axis(
    tables: checked.Embedding, axis: str | None, taker: checked.Interface
) -> checked.Embedding:
    """An optimizer may take the name of the cache's axis. With its values, it sets the cache."""
    own, theirs = (
        {value for a in side.axes if a.name == axis for value in a.values}
        for side in (tables.interface, taker)
    )
    cache = tables.cache if _LIKE_TABLE in theirs and theirs <= own else None
    axes = tuple(a for a in tables.interface.axes if a.name != axis)
    rules = tuple(r for r in tables.interface.rules if axis not in checked.axes_in(r.condition))
    return replace(tables, cache=cache, interface=replace(tables.interface, axes=axes, rules=rules))


def _optimizer(body: Body) -> checked.Optimizer | None:
    if (update := body.one(syntax.Update)) is None:
        return None
    name, file = update.optimizer.text, body.scope.file
    if name not in file.optimizers and name not in file.broken:
        fix = advice.for_optimizer(name, file.optimizers)
        body.report.add(update.loc, f"unknown optimizer `{name}`", fix)
    if (optimizer := file.optimizers.get(name)) is None:
        body.fail()
        for rule in body.all(syntax.Rule):  # They may name variants of the missing optimizer.
            names = (node for node, _ in syntax.walk(rule.condition))
            body.scope.broken |= {node.text for node in names if isinstance(node, syntax.Name)}
    return optimizer


def _table(body: Body, table: syntax.Table | None) -> checked.Storage | None:
    if table is None:
        if body.intact:
            cause = f"`{body.block.name}` has no table"
            body.report.add(body.block.loc, cause, "add `table w[d]: f32`")
        body.scope.broken.add("w")
        return None
    name = table.target.text
    refusal = (f"only the equation of the output can read `{name}`", _USE_OUTPUT)
    rows = Symbol("row of a lookup", "real", (J, D))
    body.declare(
        name, table.loc, rows if body.scope.column else Symbol("table", None, refusal=refusal)
    )
    with body.report.catching():
        if not body.scope.indices(table.target):
            body.report.add(table.loc, "a table's row has elements", f"write `{name}[d]`")
    fix = "use f32, f16, bf16 or an FP8 dtype"
    use = body.type_use(table.dtype, lambda dtype: not dtype.is_integer, "a table cannot be", fix)
    stochastic = body.switch(table.rounding, "stochastic", "nearest", default=True)
    return checked.Storage("w", use, True, stochastic, None, table.loc) if use else None


def _cache(body: Body, word: syntax.Word) -> checked.TypeUse | None:
    if word.text == _LIKE_TABLE:
        return None
    axes, fix = body.scope.axes, f"use `{_LIKE_TABLE}` or f32"
    if axis := axes.get(word.text):  # `type_use` must see only the values that are dtypes.
        axes[axis.name] = replace(axis, values=tuple(v for v in axis.values if v != _LIKE_TABLE))
    use = None
    if not axis or axes[axis.name].values:
        use = body.type_use(word, lambda dtype: not dtype.is_integer, "a cache cannot be", fix)
    if axis:
        axes[axis.name] = axis
    return use


def _output(body: Body) -> checked.TypeUse | None:
    if (output := body.one(syntax.Output)) is None:
        return None
    for extra in output.targets[1:]:
        body.report.add(extra.loc, "an embedding has one output", "remove this one")
    for target in output.targets[:1]:
        with body.report.catching():
            body.scope.indices(target)
        if target.text in _TARGETS and target.text in _defined(body):
            body.report.add(target.loc, f"`{target.text}` cannot name the output", "write `y[d]`")
    return body.type_use(
        output.dtype,
        lambda dtype: not dtype.is_integer and not dtype.is_fp8,
        "an embedding's output cannot be",
        "use f32, f16 or bf16",
    )


def _check_uses(
    body: Body, equations: tuple[Equation, ...], params: set[str], pooling: str | None, table: str
) -> None:
    allowed = {
        "coef": (
            {"sample_weight", "bag_len", *params},
            "`sample_weight`, `bag_len` and parameters",
        ),
        "dy'": ({"dy", *params}, "`dy[d]` and parameters"),
        "pooled": (set(), "`true`, `false` and variants"),
    }
    if pooling:
        inputs, words = allowed.pop("coef")
        allowed[pooling] = {table, ir.DIM, *inputs}, f"`{table}`, `dim`, {words}"
    mentioned = _mentioned(body)
    for equation in equations:
        if equation.name in allowed:
            names, words = allowed[equation.name]
            what, fix = f"`{equation.name}`", f"use only {words}"
            body.restrict(
                equation.expr, equations, names.__contains__, what, fix, equation.name == pooling
            )
        elif equation.name not in mentioned and body.ok:
            match = closest(equation.name, allowed)
            uses = f"use it in `{pooling or 'coef'}`, `pooled` or `dy'`"
            fix = f"did you mean `{match}`?" if match else uses
            body.report.add(equation.loc, f"`{equation.name}` has no effect", fix)


def _check_clashes(
    interface: checked.Interface, optimizer: checked.Optimizer, report: Report, alone: bool
) -> None:
    theirs = _places(optimizer.interface)
    params = {param.name for param in interface.params}
    theirs |= {s.name: s.loc for s in optimizer.states if s.name in params}
    theirs |= {a.name: a.loc for a in optimizer.aggregates if a.name in params}
    for name, loc in _places(interface).items():
        if theirs.get(name, loc) == loc:
            continue
        if alone:
            cause = f"`{name}` is also a name of `std.tables`, on which a lone optimizer runs"
            fix = f"rename it, or add an embedding with `update {optimizer.name}`"
            report.add(theirs[name], cause, fix)
        else:
            cause = f"`{name}` is also a name of the optimizer, at {place(theirs[name])}"
            report.add(loc, cause, "a caller sets both by name: rename one")


def _places(interface: checked.Interface) -> dict[str, Loc]:
    return {p.name: p.loc for p in interface.params} | {a.name: a.loc for a in interface.axes}


def _join(own: checked.Interface, other: checked.Interface) -> checked.Interface:
    """Both blocks of a file hold its top-level variants and rules, which count once."""
    axes = {axis.name: axis for axis in own.axes + other.axes}
    rules = {rule.loc: rule for rule in own.rules + other.rules}
    params, ranges = own.params + other.params, own.ranges + other.ranges
    return checked.Interface(params, (*axes.values(),), (*rules.values(),), ranges)
