"""The reference for table-batched embeddings. No function changes its arguments."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from opforge.dsl import ir
from opforge.dsl.reference.evaluator import Array, Grid, parameters, reduce
from opforge.errors import ArgumentError

States: TypeAlias = Mapping[str, Sequence[Array]]  # By name, then by table.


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
    slots: Array  # The row of the output that each goes to.
    coefs: Array
    output_rows: int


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
) -> list[Array]:
    """For each feature, [bags, D] if pooled, else [ids, D]. `step` is the coming update's."""
    env = parameters(op, params)
    outputs = []
    for lookups in _lookups(op, tables, batch, env):
        w = _rows(tables[lookups.table], lookups.rows)
        if op.optimizer and op.optimizer.read:
            inputs = _row_inputs(op.optimizer, states, lookups.table, lookups.rows)
            inputs |= {**env, **_known(op.optimizer, aggregates), "w": w, "step": step}
            w = Grid(("row", "d"), w.shape).formula(op.optimizer.read, inputs)
        outputs.append(_scatter(lookups.slots, lookups.coefs, w, lookups.output_rows))
    return outputs


def row_gradients(
    op: ir.Embedding,
    tables: Sequence[Array],
    batch: Batch,
    grads: Sequence[Array],
    params: Mapping[str, float],
) -> list[tuple[Array, Array]]:
    """For each table, the touched rows in rising order and their summed gradients."""
    env = parameters(op, params)
    parts = [[(np.zeros(0, np.int64), np.zeros(0), np.zeros((0, t.shape[1])))] for t in tables]
    for lookups, grad in zip(_lookups(op, tables, batch, env), grads, strict=True):
        dy = _rows(grad, lookups.slots)
        if op.upstream:
            dy = Grid(("row", "d"), dy.shape).formula(op.upstream, {**env, "dy": dy})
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
) -> tuple[list[Array], dict[str, list[Array]], dict[str, float]]:
    """The tables, states and aggregates after update number `step`, which counts from 1."""
    if (optimizer := op.optimizer) is None:
        raise ArgumentError(f"{op.name} has no optimizer")
    env = parameters(op, params)
    trained = [table for table in range(len(tables)) if table not in frozen]
    totals = _known(optimizer, aggregates)
    for aggregate in optimizer.aggregates:
        period = np.floor(Grid().formula(aggregate.period, env))
        if 1 <= period <= step and step % int(period) == 0 and trained:
            counts = {table: len(tables[table]) for table in trained}
            totals[aggregate.name] = _aggregate(aggregate, optimizer, states, counts, env)
    stored = {"w": [np.asarray(table).astype(np.float64) for table in tables]}
    for state in optimizer.states:
        stored[state.name] = [np.asarray(a).astype(_wide(state)) for a in states[state.name]]
    for table, (rows, g) in enumerate(row_gradients(op, tables, batch, grads, params)):
        if table in frozen:
            continue
        inputs = _row_inputs(optimizer, states, table, rows)
        inputs |= {**env, **totals, "w": stored["w"][table][rows], "g": g, "step": step}
        values = Grid(("row", "d"), g.shape).define(optimizer.equations, inputs)
        for name, arrays in stored.items():
            if f"{name}'" in values:
                target = arrays[table] if arrays[table].ndim == 2 else arrays[table][:, None]
                target[rows] = values[f"{name}'"]
    return stored.pop("w"), stored, totals


def _wide(state: ir.Storage) -> type[np.generic]:
    return np.int64 if state.dtype.is_integer else np.float64


def _rows(array: Array, rows: Array) -> Array:
    return np.asarray(np.asarray(array)[rows].astype(np.float64))


def _known(optimizer: ir.Optimizer, aggregates: Mapping[str, float]) -> dict[str, float]:
    return {a.name: float(aggregates.get(a.name, 0.0)) for a in optimizer.aggregates}


def _row_inputs(optimizer: ir.Optimizer, states: States, table: int, rows: Array) -> dict[str, Any]:
    inputs = {}
    for state in optimizer.states:
        values = np.asarray(states[state.name][table])[rows].astype(_wide(state))
        inputs[state.name] = values if state.per_element else values[:, None]
    return inputs


def _aggregate(
    aggregate: ir.Aggregate,
    optimizer: ir.Optimizer,
    states: States,
    row_counts: Mapping[int, int],
    env: Mapping[str, Any],
) -> float:
    values = []
    for table, count in row_counts.items():
        inputs = _row_inputs(optimizer, states, table, np.arange(count))
        values.append(Grid(("row", "d"), (count, 1)).formula(aggregate.body, {**env, **inputs}))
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
    op: ir.Embedding, tables: Sequence[Array], batch: Batch, env: Mapping[str, Any]
) -> Iterator[_Lookups]:
    offsets, all_ids = np.asarray(batch.offsets, np.int64), np.asarray(batch.ids, np.int64)
    bags = sum(batch.batch_sizes)
    if len(offsets) != bags + 1 or (np.diff(offsets, prepend=0, append=len(all_ids)) < 0).any():
        raise ArgumentError(f"`offsets` must be {bags + 1} rising positions in `ids`")
    if batch.sample_weights is None and "sample_weight" in ir.inputs_of(op.coef):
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
        inputs = {**env, "bag_len": np.bincount(bag[counted], minlength=size)[bag[kept]]}
        if batch.sample_weights is not None:
            inputs["sample_weight"] = _rows(batch.sample_weights, bounds[0] + kept)
        coefs = Grid(("lookup",), kept.shape).formula(op.coef, inputs)
        slots, output_rows = (bag[kept], size) if op.pooled else (kept, len(ids))
        yield _Lookups(table, ids[kept], slots, coefs, output_rows)
