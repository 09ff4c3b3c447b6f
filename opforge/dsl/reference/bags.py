"""A grid over the lookups of many bags, whose lengths differ."""

from dataclasses import dataclass, field

import numpy as np

from opforge.dsl import ir
from opforge.dsl.reference.evaluator import Array, Grid, reduce


@dataclass(frozen=True)
class Bags(Grid):
    """Its indices are j and d. A value for a bag is repeated over the bag's lookups."""

    lengths: Array = field(default_factory=lambda: np.zeros(0, np.int64))  # None is 0.

    @property
    def starts(self) -> Array:
        return np.asarray(np.cumsum(self.lengths) - self.lengths)

    def position(self, index: ir.Index) -> Array:
        if index.name != "j":
            return super().position(index)
        return np.asarray(np.arange(self.shape[0]) - np.repeat(self.starts, self.lengths))[:, None]

    def reduced(self, op: ir.Reduction, over: ir.Reduce, body: Array) -> Array:
        if over.index != "j":
            return super().reduced(op, over, body)
        body = np.broadcast_to(body, np.broadcast_shapes(body.shape, (self.shape[0], 1)))
        totals, starts = np.zeros(body.shape), self.starts
        for length in np.unique(self.lengths):
            lookups = starts[self.lengths == length, None] + np.arange(length)
            totals[lookups] = reduce(op, body[lookups], 1)
        return totals
