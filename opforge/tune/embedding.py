"""Trials of an embedding: training steps on scratch tables, with uniform ids."""

from functools import cached_property
from itertools import product
from typing import Any

import numpy as np

from opforge.api.embedding import EmbeddingOp
from opforge.api.parameters import placeholders
from opforge.errors import VariantError
from opforge.lowering.embedding.tuning import tuning_for
from opforge.lowering.tunable import allowed_knobs, narrowed
from opforge.runtime.views import view_of
from opforge.tune.trials import Array, Knobs, Shape, Trial, Trials

_WATCHED = 64  # The first rows of each table, which the batch is made to touch.


class EmbeddingTrials(Trials):
    at_once = 1  # Each has tables of its own.

    def __init__(self, op: EmbeddingOp, shape: Shape) -> None:
        self._op, self._device, self._shape = op, op._device, shape
        self._grad: Any = None

    def candidates(self) -> list[Knobs]:
        """Those that change the fewest knobs first."""
        op, target = self._op._ir, self._device.target
        allowed, usual, legal = allowed_knobs(op), vars(tuning_for(op, target)), []
        for values in product(*allowed.values()):
            knobs = dict(zip(allowed, values, strict=True))
            try:
                tuning_for(narrowed(op, knobs), target)
            except VariantError:
                continue
            legal.append(knobs)
        return sorted(legal, key=lambda knobs: len(knobs.items() - usual.items()))

    def prepare(self, knobs: Knobs) -> Trial:
        pinned, shape = narrowed(self._op._ir, knobs), self._shape
        op = EmbeddingOp(lambda _: pinned, self._op._target, self._op._emulate)
        tables = [(shape["rows"], shape["dim"])] * shape["tables"]
        group = op.tables(tables, parameters=placeholders(pinned))
        batch = self._batch if group._plan.weighted else self._batch[:2]
        out = group.forward(*batch)
        if self._grad is None:
            drawn = np.random.default_rng(0).standard_normal(65521)
            self._grad = self._placed(np.resize(pinned.output.round(drawn), out.shape))

        def work() -> None:
            group.forward(*batch, out=out)
            if pinned.optimizer:
                group.backward(self._grad)

        def watched() -> Array:
            ends = (group.weights[0], group.weights[-1])
            return np.stack([self._head(w).view(pinned.table.dtype.numpy) for w in ends]).astype(
                float
            )

        before = watched()
        work()
        self._agree([self._head(out), watched() - before])
        return Trial(knobs, work, 1)

    @cached_property
    def _batch(self) -> list[Any]:
        """Ids, offsets and sample weights."""
        tables, rows, batch, bag = (self._shape[s] for s in ("tables", "rows", "batch", "bag"))
        rng = np.random.default_rng(0)
        ids = rng.integers(0, rows, (tables, batch * bag))
        ids[:, :_WATCHED] = np.arange(min(_WATCHED, batch * bag)) % rows
        arrays = ids.ravel(), np.arange(tables * batch + 1) * bag, rng.random(ids.size, np.float32)
        return [self._placed(array) for array in arrays]

    def _placed(self, host: Array) -> Any:
        with self._device.on():
            array = self._device.empty(host.shape, host.dtype)
            self._device.copy(view_of("scratch", array).pointer, view_of("scratch", host))
        return array

    def _head(self, array: Any) -> Array:
        with self._device.on():
            return self._device.download(view_of("scratch", array[:_WATCHED]))
