"""Checks a `schedule` block against the op that it names."""

from opforge.dsl import checked, syntax
from opforge.dsl.blocks import Body
from opforge.dsl.diagnostics import Problem, suggest
from opforge.dsl.knobs import KNOBS, OPTIONS
from opforge.dsl.scopes import Symbol, platform_of

_EMBEDDING_SIZES = ("batch", "lookups", "d")


def check_schedule(body: Body, op: checked.Op) -> checked.Schedule | None:
    if op.family not in KNOBS:
        body.report.add(body.block.loc, f"a {op.family} has nothing to tune", "remove this block")
        return None
    legal = KNOBS[op.family]
    scope = body.scope
    scope.no_reductions = ("a schedule cannot hold a reduction", "remove it")
    taken = {*scope.symbols, *scope.axes, *(axis.name for axis in op.interface.axes)}
    names = [name for name in legal if name not in taken or name not in OPTIONS]
    scope.symbols |= {name: Symbol("knob", "int") for name in (*names, "smem", "smem_limit")}
    scope.axes |= {a.name: a for a in op.interface.axes if a.name not in scope.symbols}
    knobs: dict[str, tuple[int, ...]] = {}
    for tune in body.all(syntax.Tune):
        with body.report.catching():
            if tune.knob not in legal:
                cause = f"`{tune.knob}` is not a knob of `{op.family}`"
                raise Problem(tune.loc, cause, suggest(tune.knob, legal))
            if tune.knob in knobs:
                raise Problem(tune.loc, f"`{tune.knob}` is already tuned", "merge the two lists")
            knobs[tune.knob] = _values(body, tune, legal[tune.knob])
    for rule in body.all(syntax.Rule):
        if not rule.required:
            body.report.add(rule.loc, "a schedule has no default to `prefer`", "write `require`")
    rules, key = body.rules(static=False), _key(body, op)
    with body.report.catching():
        schedule = checked.Schedule(platform_of(body.block.platform), (*knobs.items(),), rules, key)
        return schedule if body.ok else None
    return None


def _values(body: Body, tune: syntax.Tune, legal: tuple[int, ...]) -> tuple[int, ...]:
    known = [str(value) for value in legal]
    for word in tune.values:
        if word.text not in known:
            raise Problem(
                word.loc, f"`{tune.knob}` cannot be {word.text}", f"use {', '.join(known)}"
            )
    return tuple(map(int, body.distinct(tune.values)))


def _key(body: Body, op: checked.Op) -> tuple[tuple[str, bool], ...]:
    if (statement := body.one(syntax.Key)) is None:
        return ()
    if isinstance(op, checked.TensorOp):
        sizes = dict(zip(op.index_names, "mnk", strict=True))
    else:
        sizes = {name: name for name in _EMBEDDING_SIZES}
    key: dict[str, bool] = {}
    for size in statement.sizes:
        match size:
            case syntax.Name(_, name, ()) | syntax.Apply(_, "bucket", (syntax.Name(_, name, ()),)):
                if name not in sizes:
                    body.report.add(size.loc, f"unknown size `{name}`", suggest(name, sizes))
                elif sizes[name] in key:
                    body.report.add(size.loc, f"`{name}` is listed twice", "remove one")
                else:
                    key[sizes[name]] = isinstance(size, syntax.Apply)
            case _:
                fix = f"the sizes are {', '.join(sizes)}"
                body.report.add(size.loc, "a key is a size, or `bucket(SIZE)`", fix)
    return tuple(key.items())
