"""State whose initial value reads its row, as plain state and equations.

Weights may be written at any time before training, so such a state is set by its row's first
update. One more state for each row tells whether that has happened.
"""

from dataclasses import replace

from opforge.dsl import ir, nodes
from opforge.dsl.check_optimizer import reads_the_row
from opforge.dsl.dtypes import DTYPES
from opforge.dsl.folding import fresh


def started_from_rows(optimizer: ir.Optimizer, taken: set[str]) -> ir.Optimizer:
    """`taken` has every name in use."""
    late = {
        state: state.initial
        for state in optimizer.states
        if state.initial and reads_the_row(state.initial.result, state.initial.equations)
    }
    if not late:
        return optimizer
    loc = next(iter(late.values())).result.loc
    flag = ir.Storage(fresh("started", taken), DTYPES["i8"], False, False)
    is_new = nodes.call(
        "==", loc, ir.Ref("int", nodes.NOWHERE, loc, flag.name), nodes.const(0, loc)
    )
    before = {e.name: e for initial in late.values() for e in initial.equations}
    after = [ir.Equation(f"{flag.name}'", (), nodes.const(1, loc), loc)]
    defined, current = {equation.name for equation in optimizer.equations}, {}
    for state, initial in late.items():
        loc, kind, indices = initial.result.loc, initial.result.kind, state.indices
        stored = ir.Ref(kind, frozenset(indices), loc, state.name)
        # A value that the user wrote before the first update is kept.
        is_zero = nodes.call("==", loc, stored, nodes.const(0 if kind == "int" else 0.0, loc))
        value = nodes.call(
            "if", loc, nodes.call("and", loc, is_new, is_zero), initial.result, stored
        )
        current[state.name] = now = replace(stored, name=fresh(f"{state.name}_now", taken))
        before[now.name] = ir.Equation(now.name, indices, value, loc)
        if f"{state.name}'" not in defined:
            after.append(ir.Equation(f"{state.name}'", indices, now, loc))
    others = (
        replace(equation, expr=nodes.substituted(equation.expr, current))
        for equation in optimizer.equations
        if equation.name not in before
    )
    return replace(
        optimizer,
        states=(*(replace(s, initial=None) if s in late else s for s in optimizer.states), flag),
        equations=(*before.values(), *others, *after),
        written=tuple(
            replace(e, expr=nodes.substituted(e.expr, current)) for e in optimizer.written
        ),
    )
