"""The float64 reference, on the arguments that users give to kernels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from opforge.api.batches import checked_sizes
from opforge.api.table_group import SparseGradient, TableGroup
from opforge.dsl import ir
from opforge.dsl.dtypes import F32, I64, DType
from opforge.dsl.reference import embedding
from opforge.dsl.reference.evaluator import Array, Sheet
from opforge.errors import ArgumentError
from opforge.runtime.arguments import real_number
from opforge.runtime.host_copy import numbers_of


class ReferenceStep(NamedTuple):
    """A training step in float64. `state` has arrays by table, and a number for each global."""

    output: Array
    weights: tuple[Array, ...]
    state: Mapping[str, Any]
    gradients: tuple[SparseGradient | None, ...]


@dataclass(frozen=True)
class Stored:
    """What a table group holds before a step."""

    weights: Sequence[Array]
    state: Mapping[str, Any]
    step: int  # The coming one's number.
    features: Sequence[int]
    padding_ids: Sequence[int | None]
    frozen: frozenset[int]
    seed: int = 0


def stored_in(group: TableGroup) -> Stored:
    plan, numbers = group._plan, range(len(group._plan.tables))
    tables, optimizer = sorted(plan.tables, key=lambda table: table.number), plan.op.optimizer
    with group._lock:
        state: dict[str, Any] = {
            name: [group.read(t, name) for t in numbers] for name in group.state
        }
        with group._turn():
            names = [aggregate.name for aggregate in optimizer.aggregates] if optimizer else []
            state |= {name: group._memory.read_value(name) for name in names}
        return Stored(
            [group.read(t) for t in numbers],
            state,
            group.step + 1,
            [plan.tables[slot].number for slot in plan.feature_slots],
            [table.padding if 0 <= table.padding < table.rows else None for table in tables],
            frozenset(table.number for table in tables if not table.trained),
            group._engine.seed,
        )


def training_step(
    op: ir.Embedding,
    stored: Stored,
    parameters: Mapping[str, float],
    arrays: Sequence[Any],
    batch_sizes: Any,
    trace: bool,
    stream: Any,
) -> Any:
    """`arrays` are the ids, the offsets, the sample weights and the gradient."""
    (ids, offsets, sample_weights, grad), tables = arrays, stored.weights
    batch, by_rank = _batch(op, stored, ids, offsets, sample_weights, batch_sizes, stream)
    states, totals = _states(op, stored, parameters, stream)
    sheets: list[tuple[int, Sheet]] = []

    def note(table: int, sheet: Sheet) -> None:
        sheets.extend([(table, sheet)] * trace)

    parts = embedding.forward(op, tables, states, batch, parameters, stored.step, totals, note)
    output = embedding.join_features(op, parts, flat=by_rank is not None)
    order = slice(None) if by_rank is None else _rank_order(parts, by_rank)
    if grad is None:
        return embedding.traced(op, sheets, len(tables)) if trace else output[order]
    given = numbers_of("grad", grad, op.output, stream)
    if given.shape != output.shape:
        raise ArgumentError(f"grad has shape {given.shape}; expected {output.shape}")
    (joined := np.empty(output.shape))[order] = given
    grads = embedding.split_features(op, joined, [part.shape for part in parts])
    at = embedding.Moment(states, stored.step, totals)
    sums = embedding.row_gradients(op, tables, batch, grads, parameters, at=at)
    gradients = [None if t in stored.frozen else SparseGradient(*x) for t, x in enumerate(sums)]
    if op.optimizer:
        tables, states, totals = embedding.update(
            *(op, tables, states, batch, grads, parameters, stored.step, totals),
            *(stored.frozen, note, stored.seed),
        )
    elif trace:
        embedding.row_gradients(op, tables, batch, grads, parameters, note)
    if trace:
        known = dict(zip(("row", "g"), zip(*sums, strict=True), strict=True))
        return known | totals | embedding.traced(op, sheets, len(tables))
    state = {name: tuple(each) for name, each in states.items()} | totals
    weights = tuple(np.asarray(table, np.float64) for table in tables)
    return ReferenceStep(output[order], weights, state, tuple(gradients))


def _batch(
    op: ir.Embedding,
    stored: Stored,
    ids: Any,
    offsets: Any,
    sample_weights: Any,
    batch_sizes: Any,
    stream: Any,
) -> tuple[embedding.Batch, Sequence[Sequence[int]] | None]:
    """And, if the output is flat, the batch sizes by feature and rank."""
    ids, offsets = _vector("ids", ids, I64, stream), _vector("offsets", offsets, I64, stream)
    features, by_rank = len(stored.features), None
    if sample_weights is not None:
        if not op.weighted:
            raise ArgumentError("sample_weights is given, but this variant's coef does not read it")
        sample_weights = _vector("sample_weights", sample_weights, F32, stream)
        if sample_weights.shape != ids.shape:
            raise ArgumentError(
                f"sample_weights has shape {sample_weights.shape}; expected {ids.shape}"
            )
    if batch_sizes is not None:
        sizes = tuple(map(sum, by_rank := checked_sizes(batch_sizes, features)))
    elif not len(offsets) or (len(offsets) - 1) % features:
        raise ArgumentError(
            f"offsets has {len(offsets)} entries; expected {features} features x batch size + 1"
        )
    else:
        sizes = ((len(offsets) - 1) // features,) * features
    batch = embedding.Batch(
        ids, offsets, stored.features, sizes, sample_weights, stored.padding_ids
    )
    return batch, by_rank if op.pooled else None


def _vector(name: str, array: Any, dtype: DType, stream: Any) -> Array:
    if (values := numbers_of(name, array, dtype, stream)).ndim != 1:
        raise ArgumentError(f"{name} has shape {values.shape}; expected (any,)")
    return values


def _rank_order(parts: Sequence[Array], sizes: Sequence[Sequence[int]]) -> Array:
    """The places, among the features' blocks in turn, of an output by rank and then feature."""
    ranks = [
        np.repeat(range(len(own)), own).repeat(part.shape[1])
        for part, own in zip(parts, sizes, strict=True)
    ]
    return np.argsort(np.concatenate(ranks), kind="stable")


def _states(
    op: ir.Embedding, stored: Stored, parameters: Mapping[str, float], stream: Any
) -> tuple[dict[str, list[Array]], dict[str, float]]:
    """What is not given has its initial value, as has a frozen table, which keeps no state."""
    optimizer, initials = op.optimizer, embedding.initial_values(op, parameters)
    names = [aggregate.name for aggregate in optimizer.aggregates] if optimizer else []
    for name in stored.state.keys() - {*initials, *names}:
        known = ", ".join([*initials, *names]) or "none"
        raise ArgumentError(f"state has {name!r}; this variant has {known}")
    states: dict[str, list[Array]] = {}
    for state in optimizer.states if optimizer else ():
        given, count = stored.state.get(state.name), len(stored.weights)
        if given is not None and (not isinstance(given, list | tuple) or len(given) != count):
            raise ArgumentError(
                f"state[{state.name!r}] must list an array for each of {count} tables"
            )
        states[state.name] = []
        for number, table in enumerate(stored.weights):
            shape, label = state.shape(*table.shape), f"state[{state.name!r}][{number}]"
            if given is None or number in stored.frozen:
                array = np.full(shape, state.dtype.round(initials[state.name]))
            elif (array := numbers_of(label, given[number], state.dtype, stream)).shape != shape:
                raise ArgumentError(f"{label} has shape {array.shape}; expected {shape}")
            states[state.name].append(array)
    return states, {name: real_number(name, stored.state.get(name, 0.0)) for name in names}
