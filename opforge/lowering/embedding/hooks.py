"""Each place where a spec's math enters a skeleton, as a functor."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from opforge.dsl import ir, nodes
from opforge.dsl.derivative import gradients
from opforge.dsl.dtypes import F32
from opforge.dsl.reductions import REDUCTIONS
from opforge.dsl.update_inputs import COUNT, NOISE
from opforge.lowering.embedding.records import storage_fields
from opforge.lowering.embedding.routines import COLUMN, Input, Routine, routine
from opforge.lowering.printer import C_KINDS, c_type, comment

# After the globals: 1 / the loss scale, or 0 to skip an update. No spec can have this name.
UNSCALE = "inverse loss scale"
_NOWHERE = ir.Loc("opforge", 0, 0, "built in")
_LOOKUP = (Input("sample_weight"), Input("bag_len", "int"))


@dataclass(frozen=True)
class Slot:
    """The table or a state, as the update kernel moves it."""

    field: str
    type: str
    kind: str
    per_element: bool
    stochastic: bool
    read: bool
    written: bool
    salt: int  # Separates its random roundings from those of the others.
    looked_up: bool  # If so, a frozen table has it too.
    size: int
    block: int


@dataclass(frozen=True)
class Given:
    """A built-in input of an update, and its value in C: for element `e`, if it is an array."""

    input: Input
    value: str

    @property
    def kind(self) -> str:
        return C_KINDS[self.input.kind]


_COLUMN = "team.column(e / VEC) + e % VEC"
_GIVEN = (
    Given(Input(COUNT, "int"), "count"),
    Given(Input(ir.DIM, "int"), "team.dim"),
    Given(Input(COLUMN, "int", True), _COLUMN),
    *(
        Given(
            Input(name, per_element=wide),
            f"noise(table_key, row_of(location), {stream}, {_COLUMN if wide else 0})",
        )
        for name, (stream, wide) in NOISE.items()
    ),
)


@dataclass(frozen=True)
class AggregateHook:
    role: str
    title: str
    slot: int
    body: Routine
    period: Routine
    states: tuple[str, ...]
    start: str
    join: str
    averages: bool


def value_slots(op: ir.Embedding) -> dict[str, int]:
    """Where each parameter and table-wide value lies in the kernels' array of floats.

    Those that each table has come last, table after table. Their slots are the first table's.
    """
    aggregates = op.optimizer.aggregates if op.optimizer else ()
    names = [param.name for param in op.params] + [aggregate.name for aggregate in aggregates]
    slots = {name: slot for slot, name in enumerate(names + [UNSCALE] * op.unscales)}
    return slots | {name: slot for slot, name in enumerate(op.per_table, len(names) + 1)}


def value_count(op: ir.Embedding, tables: int) -> int:
    """With room for the inverse of a loss scale."""
    return len(value_slots(op).keys() | {UNSCALE}) + tables * len(op.per_table)


def placed(
    op: ir.Embedding, slots: Mapping[str, int], values: Mapping[str, Any]
) -> Iterator[tuple[int, float]]:
    """Each number's slot. A tuple has one for each table."""
    for name, value in values.items():
        if type(value) is tuple:
            yield from ((slots[name] + t * len(op.per_table), x) for t, x in enumerate(value))
        else:
            yield slots[name], value


def states_read(op: ir.Embedding, formula: ir.Formula | None) -> dict[str, ir.Storage]:
    """The states that `formula` reads, by their field in the storage record."""
    read = ir.inputs_of(formula) if formula else set()
    return {f: s for f, s in storage_fields(op).items() if s.name in read and s is not op.table}


def read_hook(op: ir.Embedding) -> ir.Formula | None:
    return op.optimizer.read if op.optimizer else None


def gradient_sink(op: ir.Embedding) -> ir.Embedding:
    """An op whose "update" writes each row's gradient to an f32 table."""
    store = ir.Equation("w'", (ir.D,), _element("g"), _NOWHERE)
    optimizer = ir.Optimizer("gradient", (), (), (store,), None)
    table = ir.Storage("w", F32, True, False)
    return replace(op, table=table, cache=table, optimizer=optimizer)


def coef(op: ir.Embedding) -> Routine:
    return _formula("Coef", op, _LOOKUP, op.coef)


def _slope(op: ir.Embedding) -> ir.Formula:
    coef, taken = op.coef, [*value_slots(op), "step", "bag_len", "sample_weight"]
    seed = coef.result, nodes.const(1.0, coef.result.loc)
    derived = gradients(coef.equations, [seed], ["sample_weight"], taken, "coef")
    return derived.formula("sample_weight")


def slope(op: ir.Embedding) -> Routine:
    return _formula("Slope", op, _LOOKUP, _slope(op))


def slope_reads_weight(op: ir.Embedding) -> bool:
    return "sample_weight" in ir.inputs_of(_slope(op))


def upstream(op: ir.Embedding) -> Routine:
    formula = op.upstream or ir.Formula((), _element("dy"))
    if op.unscales:
        factor = ir.Ref("real", frozenset(), _NOWHERE, UNSCALE)
        true = {"dy": nodes.call("*", _NOWHERE, _element("dy"), factor)}
        formula = ir.Formula(
            tuple(replace(e, expr=nodes.substituted(e.expr, true)) for e in formula.equations),
            nodes.substituted(formula.result, true),
        )
    return _formula("Upstream", op, [Input("dy")], formula)


def read(op: ir.Embedding) -> Routine:
    formula = read_hook(op)
    if formula is None:
        return routine("Read", [Input("w", per_element=True)], {}, ())
    seen = ir.Equation("w seen", (ir.D,), formula.result, formula.result.loc)
    inputs = [Input("w", per_element=True, result=seen.name)]
    inputs += [Input(state.name, _kind(state)) for state in states_read(op, formula).values()]
    return routine(
        "Read", inputs, value_slots(op), (*formula.equations, seen), by_table=op.per_table
    )


def looked_up(op: ir.Embedding) -> set[str]:
    """The fields that a lookup reads."""
    return {"w", *states_read(op, read_hook(op))}


def slots(op: ir.Embedding) -> tuple[Slot, ...]:
    equations = op.optimizer.equations if op.optimizer else ()
    defined = {equation.name for equation in equations}
    used = ir.names_in(*(equation.expr for equation in equations))
    return tuple(
        Slot(
            field,
            c_type(storage.dtype),
            C_KINDS[_kind(storage)],
            storage.per_element,
            storage.stochastic,
            read=storage.name in used,
            written=f"{storage.name}'" in defined,
            salt=index * 0x632BE5AB % 2**32,
            looked_up=field in looked_up(op),
            size=storage.dtype.size,
            block=storage.block,
        )
        for index, (field, storage) in enumerate(storage_fields(op).items())
    )


def given(optimizer: ir.Optimizer) -> tuple[Given, ...]:
    """Those that it reads."""
    found = [node for equation in optimizer.equations for node in ir.walk(equation.expr)]
    read = {
        COLUMN if isinstance(n, ir.Position) else n.name for n in found if isinstance(n, ir.Ref)
    }
    return tuple(each for each in _GIVEN if each.input.name in read)


def has_blocks(optimizer: ir.Optimizer) -> bool:
    found = (node for equation in optimizer.equations for node in ir.walk(equation.expr))
    reduces = any(isinstance(node, ir.Reduce) and node.block for node in found)
    return reduces or any(state.block > 1 for state in optimizer.states)


def update(op: ir.Embedding, optimizer: ir.Optimizer) -> Routine:
    inputs = [Input("g", per_element=True)]
    for slot, storage in zip(slots(op), storage_fields(op).values(), strict=True):
        result = f"{storage.name}'" if slot.written else None
        inputs.append(Input(storage.name, _kind(storage), storage.per_element, result))
    inputs += [each.input for each in given(optimizer)]
    equations = optimizer.equations
    return routine("Update", inputs, value_slots(op), equations, team=True, by_table=op.per_table)


def aggregates(op: ir.Embedding, optimizer: ir.Optimizer) -> tuple[AggregateHook, ...]:
    hooks = []
    for index, aggregate in enumerate(optimizer.aggregates):
        states = states_read(op, aggregate.body)
        inputs = [Input(state.name, _kind(state)) for state in states.values()]
        hooks.append(
            AggregateHook(
                f"aggregate{index}",
                comment(f"---- The table-wide value {aggregate.name} ----"),
                value_slots(op)[aggregate.name],
                _formula(f"Body{index}", op, inputs, aggregate.body),
                _formula(f"Period{index}", op, (), aggregate.period),
                tuple(states),
                *REDUCTIONS[aggregate.op].in_doubles,
                averages=REDUCTIONS[aggregate.op].averages,
            )
        )
    return tuple(hooks)


def _formula(
    name: str, op: ir.Embedding, inputs: list[Input] | tuple[Input, ...], formula: ir.Formula
) -> Routine:
    return routine(name, inputs, value_slots(op), formula.equations, formula.result)


def _kind(storage: ir.Storage) -> ir.Kind:
    return "int" if storage.dtype.is_integer else "real"


def _element(name: str) -> ir.Ref:
    return ir.Ref("real", frozenset({ir.D}), _NOWHERE, name)
