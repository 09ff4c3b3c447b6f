"""Training steps of a table group against the reference, each from the group's own state."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from opforge.api.embedding import EmbeddingOp, Table
from opforge.api.table_group import TableGroup
from opforge.dsl import ir, reference
from opforge.dsl.dtypes import F32
from opforge.errors import ArgumentError
from opforge.verify.compare import Comparison, compare

Array = np.ndarray[Any, Any]
_STEPS = 3
# A kernel's f32 arithmetic may differ from the reference's by this share of a row's largest value.
_RELATIVE_ERROR = 5e-5


@dataclass
class Checker:
    """Steps a group, and compares all that a step gives and changes."""

    group: TableGroup
    _totals: dict[str, float] = field(default_factory=dict)

    def step(self, batch: reference.Batch, grad: Array, **options: Any) -> list[Comparison]:
        """`options` go to `forward`."""
        group, op = self.group, self.group._plan.op
        params = group.parameters
        tables, states = self.snapshot()
        step = group.step + 1
        got = group.forward(batch.ids, batch.offsets, batch.sample_weights, **options)
        want = reference.forward(op, tables, states, batch, params, step, self._totals)
        joined = join_features(op, want, flat=got.ndim == 1)
        results = [compare_output(op, got, joined)]
        grads = split_features(op, grad, [part.shape for part in want])
        frozen = {table.number for table in group._plan.tables if not table.trained}
        if op.optimizer is None:
            sparse = reference.row_gradients(op, tables, batch, grads, params)
            return results + _gradients(group.gradient(grad, dense=True), sparse)
        group.backward(grad)
        after = reference.update(
            op, tables, states, batch, grads, params, step, self._totals, frozen
        )
        new_tables, new_states, self._totals = after
        touched = [rows for rows, _ in reference.row_gradients(op, tables, batch, grads, params)]
        old, new = {"w": tables, **states}, {"w": new_tables, **new_states}
        for storage in (op.table, *op.optimizer.states):
            for number, rows in enumerate(touched):
                stored = group.read(number, None if storage is op.table else storage.name)
                if len(stored):
                    pair = old[storage.name][number], new[storage.name][number]
                    results.append(compare_stored(storage, number, stored, *pair, rows))
        return results

    def snapshot(self) -> tuple[list[Array], dict[str, list[Array]]]:
        numbers = range(len(self.group.weights))
        states = {name: [self.group.read(t, name) for t in numbers] for name in self.group.state}
        # A frozen table has no state, but the reference expects some.
        for arrays in states.values():
            for t in numbers:
                if not len(arrays[t]):
                    arrays[t] = np.zeros((len(self.group.weights[t]), *arrays[t].shape[1:]))
        return [self.group.read(t) for t in numbers], states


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


def _allowed(*arrays: Array, whole: bool = False) -> Array:
    largest = np.nan_to_num(np.maximum.reduce([np.abs(a.astype(np.float64)) for a in arrays]))
    if whole or largest.ndim == 2:
        largest = largest.max(axis=None if whole else 1, keepdims=True, initial=0)
    return np.asarray(_RELATIVE_ERROR * largest + 1e-30)


def compare_output(op: ir.Embedding, got: Array, want: Array) -> Comparison:
    return compare("output", got, want, op.output, _allowed(want, whole=True))


def compare_stored(
    storage: ir.Storage,
    number: int,
    got: Array,
    old: Array,
    new: Array,
    rows: Array,
    doubt: Array | float = 0.0,
) -> Comparison:
    """Rows that no lookup touched must keep every bit. `doubt` is a further error to allow."""
    allowed = np.zeros(new.shape) + doubt
    if not storage.dtype.is_integer:
        # Sums cancel, so an error is measured against what is typical of the array too.
        typical = np.median(np.abs(np.nan_to_num(new[rows]))) if len(rows) else 0.0
        allowed[rows] += _allowed(old[rows], new[rows]) + _RELATIVE_ERROR * typical
    if storage.stochastic:
        allowed[rows] += np.nan_to_num(storage.dtype.spacing(new[rows])) / 2
    return compare(f"{storage.name} of table {number}", got, new, storage.dtype, allowed)


def _gradients(got: list[Any], want: list[tuple[Array, Array]]) -> list[Comparison]:
    results = []
    for number, (dense, (rows, values)) in enumerate(zip(got, want, strict=True)):
        if dense is not None:
            full = np.zeros(dense.shape)
            full[rows] = values
            results.append(
                compare(f"gradient of table {number}", dense, full, F32, _allowed(full, whole=True))
            )
    return results


def verify(
    op: EmbeddingOp, arrays: Mapping[str, Array] | None, parameters: Mapping[str, float], seed: int
) -> list[Comparison]:
    """Three random steps, or one step on `arrays`."""
    rng, checked = np.random.default_rng(seed), op._ir
    values = dict(parameters)
    if arrays is not None:
        return _verify_given(op, arrays, values, rng)
    dims = (64, 20, 128) if checked.pooled else (64, 64, 64)
    tables = [Table(rows, dim, init=1.0) for rows, dim in zip((1000, 7, 3000), dims, strict=True)]
    checker, results = Checker(op.tables(tables, seed=seed, parameters=values)), []
    for step in range(1, _STEPS + 1):
        lengths = rng.integers(0, 12, (len(tables), 48))
        ids = [rng.integers(0, t.rows, n.sum()) for t, n in zip(tables, lengths, strict=True)]
        offsets = np.concatenate([[0], np.cumsum(lengths)])
        weighted = checker.group._plan.weighted
        weights = rng.uniform(0.5, 1.5, offsets[-1]).astype(np.float32) if weighted else None
        batch = reference.Batch(np.concatenate(ids), offsets, range(len(tables)), [48] * 3, weights)
        shape = (48, sum(dims)) if checked.pooled else (offsets[-1], dims[0])
        grad = checked.output.round(rng.standard_normal(shape))
        results += [replace(c, name=f"step {step}: {c.name}") for c in checker.step(batch, grad)]
    return results


def _verify_given(
    op: EmbeddingOp, arrays: Mapping[str, Array], values: dict[str, float], rng: np.random.Generator
) -> list[Comparison]:
    names = [f"table{n}" for n in range(sum(name.startswith("table") for name in arrays) or 1)]
    known = {"ids", "offsets", "sample_weights", "features", "grad", *names}
    if wrong := sorted({"ids", "offsets", *names} - set(arrays)) or sorted(set(arrays) - known):
        raise ArgumentError(
            f"the inputs {'have an unknown' if wrong[0] in arrays else 'lack the'} array "
            f"{wrong[0]}; expected ids, offsets and table0, table1, ..., and optionally "
            "sample_weights, features and grad"
        )
    if flat := [name for name in names if arrays[name].ndim != 2]:
        raise ArgumentError(f"{flat[0]} has shape {arrays[flat[0]].shape}; expected (rows, dim)")
    tables = [Table(*arrays[name].shape, init=arrays[name]) for name in names]
    features = np.ravel(arrays.get("features", range(len(tables)))).tolist()
    group = op.tables(tables, features=features, strict=True, parameters=values)
    ids, offsets, weights = arrays["ids"], arrays["offsets"], arrays.get("sample_weights")
    if weights is not None and weights.dtype.kind == "f":
        weights = weights.astype(np.float32)
    shape = group.forward(ids, offsets, weights).shape
    if offsets[0] != 0 or offsets[-1] != len(ids):
        raise ArgumentError(f"offsets must start at 0 and end at {len(ids)}, the number of ids")
    grad = op._ir.output.round(arrays["grad"] if "grad" in arrays else rng.standard_normal(shape))
    if grad.shape != shape:
        raise ArgumentError(f"grad has shape {grad.shape}; expected {shape}")
    sizes = [(len(offsets) - 1) // len(features)] * len(features)
    return Checker(group).step(reference.Batch(ids, offsets, features, sizes, weights), grad)
