"""What an embedding computes on a tiny fixed problem.

Unlike its text or its IR, that stays the same when a spec is reworded or the compiler changes.
Checkpoints store it, so the problem is part of their format.
"""

from collections.abc import Mapping

import numpy as np

from opforge.dsl import ir
from opforge.dsl.reference.embedding import Batch, forward, update
from opforge.dsl.reference.evaluator import Array

_ROWS, _DIM = 3, 4
_STEPS = (1, 2, 10, 1000)


def signature(op: ir.Embedding, params: Mapping[str, float]) -> list[float]:
    """Each step's output, and at the end the table."""
    batch = Batch(np.array([0, 2, 2, 1]), np.array([0, 3, 4]), [0], [2], 1 + _varied(4, 0) / 4)
    tables, totals, seen = [_varied(_ROWS * _DIM, 0).reshape(_ROWS, _DIM)], dict[str, float](), []
    states = {
        state.name: [np.full((_ROWS, _DIM) if state.per_element else _ROWS, state.initial)]
        for state in (op.optimizer.states if op.optimizer else ())
    }
    for step in _STEPS:
        (output,) = forward(op, tables, states, batch, params, step, totals)
        seen.append(output)
        if op.optimizer:
            grads = [_varied(output.size, step).reshape(output.shape)]
            tables, states, totals = update(op, tables, states, batch, grads, params, step, totals)
    return [float(value) for array in (*seen, *tables) for value in array.flat]


def _varied(count: int, phase: int) -> Array:
    return np.asarray(2 * np.sin(phase + np.arange(1, count + 1) ** 2))
