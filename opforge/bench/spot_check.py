"""Checks one step at a benchmark's full size, on a sample of its bags and rows."""

from dataclasses import replace
from typing import Any

import numpy as np

from opforge.api.table_group import TableGroup
from opforge.dsl import reference
from opforge.dsl.update_inputs import COUNT, NOISE, noise_values
from opforge.verify.compare import Comparison
from opforge.verify.embedding import compare_output, compare_stored

_BAGS, _ROWS, _MOST_LOOKUPS = 32, 200, 100_000
# Where a sum of gradients nearly cancels, a rule such as Adam's magnifies f32's rounding. So the
# reference runs again on gradients that are off by this share, each way, and that much is allowed.
_SHAKE = 2.0**-17
Array = np.ndarray[Any, Any]


def spot_check(group: TableGroup, batch: tuple[Any, ...], grad: Any) -> list[Comparison]:
    """`batch` and `grad` are CuPy arrays, with one feature for each table. Takes a step."""
    op, tables = group._plan.op, len(group.weights)
    assert op.optimizer is not None
    params = group.parameters
    size, step = (len(batch[1]) - 1) // tables, group.step + 1
    columns = np.cumsum([0, *(weights.shape[1] for weights in group.weights)])
    output, rng = group.forward(*batch), np.random.default_rng(0)
    grad, results, expected = grad.copy(), [], []
    used = np.flatnonzero(np.diff(batch[1][::size].get())).tolist()  # Tables that have ids.
    for t in sorted(
        {*used[:1], *used[-1:], *sorted(used, key=lambda t: len(group.weights[t]))[-1:]}
    ):
        whole, start = _feature(batch, t * size, size)
        ids = whole.ids
        part = (
            np.s_[:, columns[t] : columns[t + 1]] if op.pooled else np.s_[start : start + len(ids)]
        )

        few, _ = _feature(batch, t * size, min(_BAGS, size))
        rows = np.union1d(few.ids, ids[:1])
        places = np.searchsorted(rows, few.ids)
        table, states = _rows(group, t, rows)
        (want,) = reference.forward(op, table, states, replace(few, ids=places), params, step, {})
        results.append(compare_output(op, output[part][: len(want)].get(), want))

        # Hot rows are likely drawn. If they have too many lookups, only some get a gradient.
        most = max(_MOST_LOOKUPS * size // max(len(ids), size), 1) if op.pooling else _MOST_LOOKUPS
        every = -(-np.count_nonzero(np.isin(ids, rng.choice(ids, _ROWS))) // most)
        if every > 1:
            grad[part][np.flatnonzero(np.arange(len(grad[part])) % every)] = 0
        sources = (
            np.repeat(np.arange(size), np.diff(whole.offsets)) if op.pooled else np.arange(len(ids))
        )
        kept = sources % every == 0
        rows = np.unique(rng.choice(ids[kept], _ROWS))
        needed = kept & np.isin(ids, rows)
        if op.pooling:  # A lookup's gradient depends on its whole bag.
            needed = np.isin(sources, sources[needed])
        present, (touched, counts) = np.unique(ids[needed]), np.unique(ids, return_counts=True)
        # Other lookups get an id out of range, which the reference skips.
        places = np.where(needed, np.searchsorted(present, ids), -1)
        table, states = _rows(group, t, present)
        drawn = group._engine.seed, step, t, present, table[0].shape[1]
        by_row = {name: noise_values(name, *drawn) for name in NOISE}
        by_row[COUNT] = counts[np.searchsorted(touched, present), None]
        sampled, exact = replace(whole, ids=places), grad[part].get().astype(np.float64)
        stored, shake = [{"w": table, **states}], _SHAKE * rng.standard_normal(exact.shape)
        for given in (exact, exact * (1 + shake), exact * (1 - shake)):
            new_table, new_states, _ = reference.update(
                op, table, states, sampled, [given], params, step, {}, by_row=by_row
            )
            stored.append({"w": new_table, **new_states})
        at = np.searchsorted(present, rows)
        expected.append((t, rows, [{n: [x[at]] for n, (x,) in s.items()} for s in stored]))
    group.backward(grad)
    for t, rows, stored in expected:
        table, states = _rows(group, t, rows)
        for storage in (op.table, *op.optimizer.states):
            got, before, after, *shaken = (
                x[storage.name][0] for x in ({"w": table, **states}, *stored)
            )
            touched, doubt = np.arange(len(rows)), np.abs(np.array(shaken) - after).max(0)
            results.append(compare_stored(storage, t, got, before, after, touched, doubt))
    return results


def _feature(batch: tuple[Any, ...], first_bag: int, bags: int) -> tuple[reference.Batch, int]:
    offsets = batch[1][first_bag : first_bag + bags + 1].get()
    within = slice(int(offsets[0]), int(offsets[-1]))
    ids, weights = (None if array is None else array[within].get() for array in batch[::2])
    return reference.Batch(
        np.asarray(ids), offsets - offsets[0], [0], [bags], weights
    ), within.start


def _rows(group: TableGroup, table: int, rows: Array) -> tuple[list[Array], dict[str, list[Array]]]:
    dtypes = group._memory.dtypes
    taken = {
        name: [arrays[table][rows].get().view(dtypes[name].numpy)]
        for name, arrays in {"w": group.weights, **group.state}.items()
    }
    return taken.pop("w"), taken
