"""The reference for table-batched embeddings. No function changes its arguments."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from opforge.dsl import ir
from opforge.dsl.dtypes import F32
from opforge.dsl.pooling import backward
from opforge.dsl.reference.bags import Bags
from opforge.dsl.reference.evaluator import Array, Grid, Sheet, parameters, reduce
from opforge.dsl.update_inputs import COUNT, NOISE, noise_values
from opforge.errors import ArgumentError

States: TypeAlias = Mapping[str, Sequence[Array]]  # By name, then by table.
# Is shown each sheet that is evaluated, with its table's number.
Note: TypeAlias = Callable[[int, Sheet], None]


def _unnoted(table: int, sheet: Sheet) -> None:
    pass


@dataclass(frozen=True)
class Batch:
    """Bags go by feature, then by sample; bag `i` holds `ids[offsets[i]:offsets[i + 1]]`.

    A padding id is skipped and not counted in `bag_len`. An id out of range is skipped and counted.
    Unpooled, a skipped lookup gives a row of zeros.
    """

    ids: Array
    offsets: Array
    feature_tables: Sequence[int]
    batch_sizes: Sequence[int]  # One per feature.
    sample_weights: Array | None = None
    padding_ids: Sequence[int | None] | None = None  # One per table.


@dataclass(frozen=True)
class _Lookups:
    """The lookups of one feature that are not skipped."""

    table: int
    rows: Array
    places: Array  # In `ids`.
    slots: Array  # The row of the output that each goes to.
    coefs: Array
    output_rows: int
    inputs: Mapping[str, Array]  # The `bag_len` and the `sample_weight` of each.


@dataclass(frozen=True)
class Moment:
    """What a spec's `read` uses beside the row. `step` is the coming update's."""

    states: States = field(default_factory=dict)
    step: int = 1
    aggregates: Mapping[str, float] = field(default_factory=dict)


def initial_values(op: ir.Embedding, params: Mapping[str, float]) -> dict[str, float]:
    """What each state holds before training."""
    env = parameters(op, params)
    return {
        state.name: Grid().formula(state.initial, env).item() if state.initial else 0
        for state in (op.optimizer.states if op.optimizer else ())
    }


def forward(
    op: ir.Embedding,
    tables: Sequence[Array],
    states: States,
    batch: Batch,
    params: Mapping[str, float],
    step: int,
    aggregates: Mapping[str, float],
    note: Note = _unnoted,
) -> list[Array]:
    """For each feature, [bags, D] if pooled, else [ids, D]. `step` is the coming update's."""
    env = parameters(op, params)
    outputs = []
    for lookups in _lookups(op, tables, batch, env, note):
        w = _seen(op, tables, lookups, params, Moment(states, step, aggregates), note)
        if op.pooling:
            output = np.zeros((lookups.output_rows, w.shape[1]))
            output[lookups.slots] = _over_bags("y", op.pooling, lookups, {**env, "w": w}, note)
        else:
            output = _scatter(lookups.slots, lookups.coefs, w, lookups.output_rows)
        outputs.append(output)
    return outputs


def _seen(
    op: ir.Embedding,
    tables: Sequence[Array],
    lookups: _Lookups,
    params: Mapping[str, float],
    at: Moment,
    note: Note = _unnoted,
) -> Array:
    w = _rows(tables[lookups.table], lookups.rows)
    if not (op.optimizer and op.optimizer.read):
        return w
    inputs = _row_inputs(op.optimizer, at.states, lookups.table, lookups.rows)
    inputs |= parameters(op, params, lookups.table)
    inputs |= {**_known(op.optimizer, at.aggregates), "w": w, "step": at.step}
    grid = Grid(("row", "d"), w.shape)
    return _formula("read", op.optimizer.read, grid, inputs, lookups.table, lookups.rows, note)


def _over_bags(
    name: str, formula: ir.Formula, lookups: _Lookups, given: Mapping[str, Any], note: Note
) -> Array:
    """Its value at each lookup and column."""
    _, lengths = np.unique(lookups.slots, return_counts=True)
    grid = Bags(("j", "d"), given["w"].shape, lengths=lengths)
    inputs = {**given, **{key: each[:, None] for key, each in lookups.inputs.items()}}
    inputs[ir.DIM] = grid.shape[1]
    while name in inputs or any(name == equation.name for equation in formula.equations):
        name += "_"
    return _formula(name, formula, grid, inputs, lookups.table, lookups.places, note)


def row_gradients(
    op: ir.Embedding,
    tables: Sequence[Array],
    batch: Batch,
    grads: Sequence[Array],
    params: Mapping[str, float],
    note: Note = _unnoted,
    at: Moment | None = None,
) -> list[tuple[Array, Array]]:
    """For each table, the touched rows in rising order and their summed gradients."""
    env = parameters(op, params)
    parts = [[(np.zeros(0, np.int64), np.zeros(0), np.zeros((0, t.shape[1])))] for t in tables]
    for lookups, grad in zip(_lookups(op, tables, batch, env), grads, strict=True):
        dy = _rows(grad, lookups.slots)
        if op.upstream:
            grid, inputs = Grid(("lookup", "d"), dy.shape), {**env, "dy": dy}
            dy = _formula("dy'", op.upstream, grid, inputs, lookups.table, lookups.places, note)
        if op.pooling:
            given = {**env, "dy": dy, "w": _seen(op, tables, lookups, params, at or Moment())}
            dy = _over_bags("dw", backward(op).formula("w"), lookups, given, note)
        parts[lookups.table].append((lookups.rows, lookups.coefs, dy))
    gradients = []
    for part in parts:
        ids, coefs, dy = map(np.concatenate, zip(*part, strict=True))
        rows, slots = np.unique(ids, return_inverse=True)
        gradients.append((rows, _scatter(slots, coefs, dy, len(rows))))
    return gradients


def update(
    op: ir.Embedding,
    tables: Sequence[Array],
    states: States,
    batch: Batch,
    grads: Sequence[Array],
    params: Mapping[str, float],
    step: int,
    aggregates: Mapping[str, float],
    frozen: Collection[int] = (),
    note: Note = _unnoted,
    seed: int = 0,
    by_row: Mapping[str, Array] | None = None,
) -> tuple[list[Array], dict[str, list[Array]], dict[str, float]]:
    """The tables, states and aggregates after update number `step`, which counts from 1.

    For one table that is a sample of a larger one, `by_row` has each row's true count and noise.
    """
    if (optimizer := op.optimizer) is None:
        raise ArgumentError(f"{op.name} has no optimizer")
    env = parameters(op, params)
    trained = [table for table in range(len(tables)) if table not in frozen]
    totals = _known(optimizer, aggregates)
    for aggregate in optimizer.aggregates:
        period = np.floor(Grid().formula(aggregate.period, env))
        if 1 <= period <= step and step % int(period) == 0 and trained:
            counts = {table: len(tables[table]) for table in trained}
            totals[aggregate.name] = _aggregate(aggregate, optimizer, states, counts, env, note)
    stored = {"w": [np.asarray(table).astype(np.float64) for table in tables]}
    for state in optimizer.states:
        stored[state.name] = [np.asarray(a).astype(_wide(state)) for a in states[state.name]]
    dtypes = {f"{storage.name}'": storage.dtype for storage in (op.table, *optimizer.states)}
    results = {e.name: dtypes[e.name] for e in optimizer.equations if e.name in dtypes}
    blocks = {storage.name: storage.block for storage in (op.table, *optimizer.states)}
    read = ir.names_in(*(equation.expr for equation in (*optimizer.equations, *optimizer.written)))
    sums = row_gradients(op, tables, batch, grads, params, note, Moment(states, step, aggregates))
    for table, (rows, g) in enumerate(sums):
        if table in frozen:
            continue
        inputs = _row_inputs(optimizer, states, table, rows, dim := g.shape[1])
        inputs |= parameters(op, params, table) | totals
        inputs |= {"w": stored["w"][table][rows], "g": g, "step": step}
        inputs |= {n: noise_values(n, seed, step, table, rows, dim) for n in NOISE if n in read}
        inputs |= {ir.DIM: dim} if ir.DIM in read else {}
        if COUNT in read:
            own = [each.rows for each in _lookups(op, tables, batch, env) if each.table == table]
            inputs[COUNT] = np.unique(np.concatenate(own), return_counts=True)[1][:, None]
        inputs |= {name: values[rows] for name, values in (by_row or {}).items()}
        grid, place = Grid(("row", "d"), g.shape), f"table {table}"
        note(
            table, sheet := Sheet(grid, optimizer.equations, inputs, results, place, {"row": rows})
        )
        values = sheet.values()
        for name, arrays in stored.items():
            if f"{name}'" in values:
                target = arrays[table] if arrays[table].ndim == 2 else arrays[table][:, None]
                value = np.broadcast_to(values[f"{name}'"], g.shape)[:, :: blocks[name]]
                target[rows] = value[:, : target.shape[1]]
    return stored.pop("w"), stored, totals


def join_features(op: ir.Embedding, parts: Sequence[Array], flat: bool = False) -> Array:
    if flat:
        return np.concatenate([part.ravel() for part in parts])
    return np.concatenate(parts, axis=1 if op.pooled else 0)


def split_features(
    op: ir.Embedding, array: Array, shapes: Sequence[tuple[int, ...]]
) -> list[Array]:
    if array.ndim == 1:
        parts = np.split(array, np.cumsum([np.prod(shape) for shape in shapes])[:-1])
        return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]
    axis = 1 if op.pooled else 0
    return np.split(array, np.cumsum([shape[axis] for shape in shapes])[:-1], axis=axis)


def traced(
    op: ir.Embedding, sheets: Sequence[tuple[int, Sheet]], tables: int
) -> dict[str, tuple[Array | None, ...]]:
    """For each table, each equation's value for each of its touched rows, or else its lookups.

    `sheets` are those of a forward, and perhaps of its update, which a frozen table lacks.
    """
    kinds: dict[tuple[str, ...], list[tuple[int, Sheet]]] = {}
    for table, sheet in sheets:
        kinds.setdefault(tuple(sheet.results), []).append((table, sheet))
    trace: dict[str, tuple[Array | None, ...]] = {}
    for kind, alike in kinds.items():
        if not {"coef", "read", "y", "dy'", "dw", "w'"}.isdisjoint(
            kind
        ):  # A global's terms are left out.
            parts: dict[str, list[list[Array]]] = {}
            for table, sheet in alike:
                for name, value in shown(op, sheet).items():
                    parts.setdefault(name, [[] for _ in range(tables)])[table].append(value)
            for name, each in parts.items():
                trace[name] = tuple(np.concatenate(own) if own else None for own in each)
    return trace


def shown(op: ir.Embedding, sheet: Sheet) -> dict[str, Array]:
    """A row's number, what is stored of it and its gradient, and then the equations."""
    grid, optimizer, wide = sheet.grid, op.optimizer, {"w": True, "g": True, "dy": True}
    written, found = op.written, {}
    if optimizer and "row" in grid.indices:
        written, found = optimizer.written, {"row": sheet.numbers["row"]}
        wide |= {state.name: state.per_element for state in optimizer.states}
    elif "j" not in grid.indices:
        written = tuple(e for e in written if not any(map(_spans_lookups, ir.walk(e.expr))))
    wide = {name: per_element for name, per_element in wide.items() if name in sheet.inputs}
    wide |= {e.name: bool(set(e.indices) - {ir.J}) for e in (*sheet.equations, *written)}
    order, values = {e.name: at for at, e in enumerate(written)}, sheet.values(written)
    for name in sorted(wide, key=lambda name: order.get(name, -1)):
        if name in values and len(grid.shape) > wide[name]:
            full = np.broadcast_to(values[name], grid.shape)
            found[name] = full if full.ndim == 1 + wide[name] else full[:, 0]
    return found


def _spans_lookups(node: ir.Expr) -> bool:
    return isinstance(node, ir.Reduce | ir.Position)


def _formula(
    name: str,
    formula: ir.Formula,
    grid: Grid,
    inputs: Mapping[str, Any],
    table: int,
    numbers: Array,
    note: Note,
) -> Array:
    """The result, over the whole grid. `numbers` are those of its first index."""
    indices = tuple(formula.result.varies)
    equations = (*formula.equations, ir.Equation(name, indices, formula.result, formula.result.loc))
    sheet = Sheet(
        grid, equations, inputs, {name: F32}, f"table {table}", {grid.indices[0]: numbers}
    )
    note(table, sheet)
    return np.broadcast_to(sheet.values()[name], grid.shape)


def _wide(state: ir.Storage) -> type[np.generic]:
    return np.int64 if state.dtype.is_integer else np.float64


def _rows(array: Array, rows: Array) -> Array:
    return np.asarray(np.asarray(array)[rows].astype(np.float64))


def _known(optimizer: ir.Optimizer, aggregates: Mapping[str, float]) -> dict[str, float]:
    return {a.name: float(aggregates.get(a.name, 0.0)) for a in optimizer.aggregates}


def _row_inputs(
    optimizer: ir.Optimizer, states: States, table: int, rows: Array, dim: int = 1
) -> dict[str, Any]:
    """A block's value is repeated over as much of it as lies within `dim`."""
    inputs = {}
    for state in optimizer.states:
        values = np.asarray(states[state.name][table])[rows].astype(_wide(state))
        if state.block > 1:
            values = values[:, np.arange(dim) // state.block]
        inputs[state.name] = values if state.per_element else values[:, None]
    return inputs


def _aggregate(
    aggregate: ir.Aggregate,
    optimizer: ir.Optimizer,
    states: States,
    row_counts: Mapping[int, int],
    env: Mapping[str, Any],
    note: Note,
) -> float:
    values = []
    for table, count in row_counts.items():
        rows, grid = np.arange(count), Grid(("row", "d"), (count, 1))
        inputs = {**env, **_row_inputs(optimizer, states, table, rows)}
        values.append(_formula(aggregate.name, aggregate.body, grid, inputs, table, rows, note))
    with np.errstate(all="ignore"):
        return float(reduce(aggregate.op, np.concatenate(values), 0).item())


def _scatter(slots: Array, coefs: Array, values: Array, count: int) -> Array:
    total = np.zeros((count, values.shape[1]))
    order = np.argsort(slots, kind="stable")
    used, starts = np.unique(slots[order], return_index=True)
    with np.errstate(all="ignore"):
        total[used] = np.add.reduceat(coefs[order, None] * values[order], starts)
    return total


def _lookups(
    op: ir.Embedding,
    tables: Sequence[Array],
    batch: Batch,
    env: Mapping[str, Any],
    note: Note = _unnoted,
) -> Iterator[_Lookups]:
    offsets, all_ids = np.asarray(batch.offsets, np.int64), np.asarray(batch.ids, np.int64)
    bags = sum(batch.batch_sizes)
    if len(offsets) != bags + 1 or (np.diff(offsets, prepend=0, append=len(all_ids)) < 0).any():
        raise ArgumentError(f"`offsets` must be {bags + 1} rising positions in `ids`")
    if batch.sample_weights is None and op.weighted:
        raise ArgumentError(f"this variant of {op.name} needs `sample_weights`")
    first = 0
    for table, size in zip(batch.feature_tables, batch.batch_sizes, strict=True):
        bounds = offsets[first : first + size + 1]
        first += size
        ids = all_ids[bounds[0] : bounds[-1]]
        bag = np.repeat(np.arange(size), np.diff(bounds))
        padding = None if batch.padding_ids is None else batch.padding_ids[table]
        counted = np.ones(len(ids), bool) if padding is None else ids != padding
        kept = np.flatnonzero(counted & (ids >= 0) & (ids < len(tables[table])))
        inputs = {"bag_len": np.bincount(bag[counted], minlength=size)[bag[kept]]}
        if batch.sample_weights is not None:
            inputs["sample_weight"] = _rows(batch.sample_weights, bounds[0] + kept)
        grid, places = Grid(("lookup",), kept.shape), bounds[0] + kept
        shows = _unnoted if op.pooling else note
        coefs = _formula("coef", op.coef, grid, {**env, **inputs}, table, places, shows)
        slots, output_rows = (bag[kept], size) if op.pooled else (kept, len(ids))
        yield _Lookups(table, ids[kept], places, slots, coefs, output_rows, inputs)
