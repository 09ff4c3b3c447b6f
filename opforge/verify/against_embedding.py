"""An optimizer or a lookup against a user's function, over a few training steps."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from opforge.api.embedding import EmbeddingOp, Table
from opforge.dsl import ir, reference
from opforge.dsl.reference.blame import not_finite, spelled
from opforge.dsl.reference.bounds import errors, finite_part
from opforge.dsl.reference.embedding import join_features, shown, split_features
from opforge.dsl.reference.evaluator import Array
from opforge.dsl.update_inputs import COUNT, NOISE
from opforge.errors import ArgumentError
from opforge.verify.embedding import Checker, as_stored, factor_error, random_step, shapes_for
from opforge.verify.function import Function, Result, Terms, heading

_STEPS = (1, 2, 3, 1000)
_KINDS = ("random rows", "a few small rows", "rows of zeros and tiny gradients")  # By table.
_SUM = 2.0**-20  # The error of a sum of lookups, as a share of the sum of their magnitudes.
_REORDERED = 2.0**-20  # The relative error of the same arithmetic in another order.
_MARGIN = 4  # Over the bound for f32, since an update's roots and powers are quick ones.


def difference(op: EmbeddingOp, function: Function, terms: Terms) -> str:
    """The first that it finds, or nothing. Each step starts from what the kernels stored."""
    spec, rng, looks_up = op._ir, terms.rng, function.names("ids")
    if terms.inputs:
        raise ArgumentError("an embedding's tables and batches are drawn; `sizes` can shape them")
    if not (looks_up or spec.optimizer):
        raise ArgumentError(
            f"{spec.name} has no optimizer, so the function takes (w, ids, offsets)"
        )
    equations = spec.optimizer.equations if spec.optimizer and not looks_up else ()
    if NOISE.keys() & ir.names_in(*(equation.expr for equation in equations)):
        raise ArgumentError(
            f"{spec.name} draws noise, which no function can repeat; check a variant without it"
        )
    shapes, batch_size, bag = shapes_for(spec, {"rows": 200} | dict(terms.sizes))
    if "rows" not in terms.sizes:
        shapes[1::3] = [(7, dim) for _, dim in shapes[1::3]]
    tables = [Table(*shape, init=_weights(t % 3, shape, rng)) for t, shape in enumerate(shapes)]
    checker = Checker(group := op.tables(tables, parameters=terms.parameters))
    for step in _STEPS:
        batch, grad = random_step(group, shapes, batch_size, bag, rng)
        group.step, counts = step - 1, np.diff(batch.offsets[::batch_size])
        forms = [
            (batch_size if spec.pooled else n, dim)
            for n, (_, dim) in zip(counts, shapes, strict=True)
        ]
        parts = split_features(spec, grad.astype(np.float64), forms)
        parts = [_gradient(t % 3, part, rng) for t, part in enumerate(parts)]
        grad, before = spec.output.round(join_features(spec, parts)), checker.snapshot()
        checker.step(batch, grad)
        if looks_up:
            results = _lookups(checker, function, terms, batch, before, forms, step)
        else:
            results = _updates(checker, function, terms, batch, before[0], parts)
        for table, found in results:
            sheets = [sheet for number, sheet in checker.sheets if number == table]
            case = f"{_KINDS[table % 3]} at step {step}"
            if found:
                lines = [heading(spec, function, case, terms), found, not_finite(sheets)]
                return "\n".join(filter(None, lines))
            if terms.usual and not table and (problem := not_finite(sheets)):
                return f"{spec.name} is not finite on {case}\n{problem}"
    return ""


def _weights(kind: int, shape: tuple[int, int], rng: np.random.Generator) -> Array:
    """Beside small weights, a small error of an update shows."""
    rows = rng.uniform(-1, 1, shape) * (1, 1e-3, 0.05)[kind]
    return np.where((kind == 2) & (np.arange(shape[0])[:, None] % 3 == 0), 0, rows)


def _gradient(kind: int, usual: Array, rng: np.random.Generator) -> Array:
    """Tiny ones show where an epsilon stands, and the largest meet a clip."""
    if kind < 2:
        return usual
    magnitudes = rng.choice([0, 1e-9, 1e-8, 1e-7, 1e-5, 1e-3, 100], (len(usual), 1))
    return np.asarray(usual * magnitudes)


def _updates(
    checker: Checker,
    function: Function,
    terms: Terms,
    batch: reference.Batch,
    tables: Sequence[Array],
    grads: Sequence[Array],
) -> Iterator[tuple[int, str]]:
    group, op = checker.group, checker.group._plan.op
    assert op.optimizer
    written = {equation.name for equation in op.optimizer.written}
    own = {e.name for e in op.optimizer.equations} - written  # For states that start from the row.
    storages = [
        op.table,
        *(s for s in op.optimizer.states if f"{s.name}'" not in own or f"{s.name}_now" in own),
    ]
    magnitudes = [np.abs(op.output.round(grad).astype(np.float64)) for grad in grads]
    sums = reference.row_gradients(
        replace(op, upstream=None, optimizer=None), tables, batch, magnitudes, terms.parameters
    )
    for table, sheet in checker.sheets:
        if "w'" not in sheet.results or not len(rows := sheet.numbers["row"]):
            continue
        values, old = shown(op, sheet), {}
        sheets = [each for number, each in checker.sheets if number == table]
        doubt = _SUM + factor_error(sheets, "coef", "dy'", "dw")
        bounds = errors(sheet, doubts={"g": doubt * np.abs(sums[table][1])})
        for storage in storages:
            now = f"{storage.name}_now"
            old[storage.name] = values[now if now in own else storage.name]
        for storage in (each for each in storages if each.block > 1):
            old[storage.name] = as_stored(storage, old[storage.name])
        named = (
            {name: x for name, x in sheet.inputs.items() if not np.ndim(x)} | terms.rounded | old
        )
        del named["w"]
        named = {name: x for name, x in named.items() if not name.startswith("@")}
        for name in sheet.inputs.keys() & {COUNT, ir.DIM}:
            given = sheet.inputs[name]
            named.setdefault(name[1:], given[:, 0] if np.ndim(given) else given)
        wanted = function(
            {"w": old["w"], "g": values["g"]}, named, {n: x.shape for n, x in old.items()}
        )
        for storage in (each for each in (*storages[1:], op.table) if each.name in wanted):
            name, exact = storage.name, values.get(f"{storage.name}'", old[storage.name])
            if storage.block > 1 and f"{name}'" in values:
                exact = as_stored(storage, exact)
            bound = np.broadcast_to(bounds.get(f"{name}'", 0.0), sheet.grid.shape)
            allowed = _MARGIN * as_stored(storage, bound)
            if not storage.dtype.is_integer:
                allowed = allowed + _REORDERED * finite_part(np.abs(exact) + np.abs(old[name]))
            if storage.stochastic:
                allowed = allowed + np.nan_to_num(storage.dtype.spacing(exact)) / 2
            stored = group.read(table, None if storage is op.table else name)[rows]
            result = Result(f"{name}'", storage.dtype, stored, wanted[name], exact, allowed)
            if found := result.difference(function, terms, partial(_there, values)):
                yield table, found
        yield table, ""


def _lookups(
    checker: Checker,
    function: Function,
    terms: Terms,
    batch: reference.Batch,
    before: tuple[list[Array], dict[str, list[Array]]],
    forms: Sequence[tuple[int, int]],
    step: int,
) -> Iterator[tuple[int, str]]:
    op, (tables, states), size = checker.group._plan.op, before, batch.batch_sizes[0]
    got, exact = (split_features(op, array, forms) for array in checker.outputs)
    plain, magnitudes = replace(op, optimizer=None), [np.abs(w.astype(np.float64)) for w in tables]
    sums = reference.forward(plain, magnitudes, {}, batch, terms.parameters, step, {})
    for table, w in enumerate(tables):
        offsets = batch.offsets[table * size : (table + 1) * size + 1]
        own = slice(offsets[0], offsets[-1])
        named: dict[str, Any] = {
            "ids": batch.ids[own],
            "offsets": offsets - offsets[0],
            "step": step,
        }
        if batch.sample_weights is not None:
            named["sample_weights"] = batch.sample_weights[own]
        named = terms.rounded | {name: arrays[table] for name, arrays in states.items()} | named
        wanted = function({"w": w}, named, {"output": forms[table]})["output"]
        sheets = [sheet for number, sheet in checker.sheets if number == table]
        allowed = (_MARGIN * _SUM + _MARGIN * factor_error(sheets, "coef", "read", "y")) * (
            abs(sums[table]) + abs(exact[table])
        )
        result = Result("output", op.output, got[table], wanted, exact[table], allowed)
        yield table, result.difference(function, terms, partial(_bag, op.pooled, named))


def _there(values: Mapping[str, Array], at: tuple[int, ...]) -> list[str]:
    return [
        f"{name}{'[d]' * (array.ndim == 2)} = {spelled(array[at[: array.ndim]])}"
        for name, array in values.items()
        if array.ndim <= len(at) and name != "row"
    ]


def _bag(pooled: bool, named: Mapping[str, Any], at: tuple[int, ...]) -> list[str]:
    own = slice(*named["offsets"][at[0] : at[0] + 2]) if pooled else slice(at[0], at[0] + 1)
    return [
        f"{name} = [{', '.join(map(spelled, named[name][own]))}]"
        for name in ("ids", "sample_weights")
        if name in named
    ]
