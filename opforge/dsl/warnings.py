"""What is legal in a spec, and probably not meant.

Every variant counts as a use, so nothing is said of what only some variants need. Nothing is said
of a name that starts with `_` either.
"""

from collections.abc import Iterable, Iterator, Mapping

from opforge.dsl import checked, ir, syntax
from opforge.dsl.check_optimizer import reads_the_row
from opforge.dsl.diagnostics import warning_at
from opforge.dsl.loader import File
from opforge.errors import Diagnostic

_EMBEDDING_RESULTS = ("coef", "y", "pooled", "dy'")


def warnings_of(file: File) -> Iterator[Diagnostic]:
    """`file` has no error. Those that it imports are not looked at."""
    for statement in file.statements:
        match statement:
            case syntax.Fn(extern=False):
                used = _names(statement.body)
                for param in statement.params:
                    if param.text not in used:
                        yield from _unused("parameter", param.text, param.loc)
            case syntax.Block(keyword="schedule"):
                pass
            case syntax.Block():
                yield from _without_effect(statement)
                if statement.keyword == "optimizer":
                    optimizer = file.scope.optimizers[statement.name]
                    assert optimizer
                    yield from _constant_states(optimizer)
                    yield from _blind_update(optimizer)
                elif isinstance(op := file.ops[statement.name], checked.Embedding):
                    yield from _dropped_gradient(op)


def _names(*exprs: syntax.Expr | None) -> set[str]:
    nodes = (node for expr in exprs if expr for node, _ in syntax.walk(expr))
    return {node.text for node in nodes if isinstance(node, syntax.Name)}


def _reached(roots: Iterable[str], uses: Mapping[str, set[str]]) -> set[str]:
    reached, pending = set(), list(roots)
    while pending:
        if (name := pending.pop()) not in reached:
            reached.add(name)
            pending += uses.get(name, ())
    return reached


def _without_effect(block: syntax.Block) -> Iterator[Diagnostic]:
    """By the text, since checking has folded away the uses of an equation that is only a name."""
    defined = [("parameter", param.name, param.loc) for param in block.params]
    uses: dict[str, set[str]] = {}
    roots = set(_EMBEDDING_RESULTS if block.keyword == "embedding" else ())
    for statement in block.body:
        match statement:
            case syntax.Equation(loc, syntax.Name(text=name) as target, value):
                uses[name] = _names(value, *(each.value for each in target.subscripts))
                defined.append(("equation", name, loc))
                roots |= {name} if name.endswith("'") else set()
            case syntax.Global(loc, name, value, period):
                uses[name] = _names(value, period)
                defined.append(("global", name, loc))
            case syntax.Input():
                defined += [("input", target.text, target.loc) for target in statement.targets]
            case syntax.Output():
                roots |= {target.text for target in statement.targets}
            case syntax.Group():
                roots.add(statement.sizes.text)
            case syntax.State():
                roots |= _names(statement.initial)
            case syntax.Read():
                roots |= _names(statement.value)
    live, mentioned = _reached(roots, uses), set[str]().union(*uses.values())
    for noun, name, loc in defined:
        if name in live:
            continue
        if name not in mentioned:
            yield from _unused(noun, name, loc)
        elif noun in ("parameter", "input") and not name.startswith("_"):
            user = next(other for other in uses if name in uses[other])
            message = f"the {noun} `{name}` has no effect: it is used only by unused equations"
            yield warning_at(loc, message, f"use `{user}`, or remove both")


def _unused(noun: str, name: str, loc: ir.Loc) -> Iterator[Diagnostic]:
    if not name.startswith("_"):
        fix = f"use it, remove it, or name it `_{name}` to keep it"
        yield warning_at(loc, f"the {noun} `{name}` is never used", fix)


def _constant_states(optimizer: checked.Optimizer) -> Iterator[Diagnostic]:
    """One that starts from the row is meant to remember it."""
    changed = {
        equation.name[:-1]
        for equation in optimizer.equations
        if equation.name.endswith("'")
        and not (isinstance(equation.expr, ir.Ref) and equation.expr.name == equation.name[:-1])
    }
    for state in optimizer.states:
        if state.name in changed or state.name.startswith("_"):
            continue
        if not (state.initial and reads_the_row(state.initial, optimizer.equations)):
            index = "[d]" if state.block == 1 else f"[d // {state.block}]"
            following = f"{state.name}'" + index * state.per_element
            fix = f"give it a next value, as in `{following} = ...`, or make it a parameter"
            yield warning_at(state.loc, f"the state `{state.name}` is never updated", fix)


def _blind_update(optimizer: checked.Optimizer) -> Iterator[Diagnostic]:
    """The gradient may reach the row in a later step, through a state, or only in lookups."""
    uses = {equation.name: ir.names_in(equation.expr) for equation in optimizer.equations}
    uses |= {aggregate.name: ir.names_in(aggregate.body) for aggregate in optimizer.aggregates}
    for state in optimizer.states:
        uses[state.name] = {f"{state.name}'"}
    if "g" not in _reached({"w'", *ir.names_in(*filter(None, [optimizer.read]))}, uses):
        loc = next(equation.loc for equation in optimizer.equations if equation.name == "w'")
        fix = "make `w'[d]` depend on `g[d]`, directly or through a state"
        yield warning_at(loc, "this update ignores the gradient `g`, so nothing is learned", fix)


def _dropped_gradient(op: checked.Embedding) -> Iterator[Diagnostic]:
    uses = {equation.name: ir.names_in(equation.expr) for equation in op.equations}
    for equation in op.equations:
        if equation.name == "dy'" and "dy" not in _reached(["dy'"], uses):
            message = "this ignores the gradient `dy`, so nothing is learned"
            yield warning_at(equation.loc, message, "make `dy'[d]` depend on `dy[d]`")
