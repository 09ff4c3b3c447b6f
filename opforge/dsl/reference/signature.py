"""What an embedding computes on a tiny fixed problem.

Unlike its text or its IR, that stays the same when a spec is reworded or the compiler changes.
Checkpoints and state_dicts store it, so the problem is part of their formats.
"""

from binascii import crc32
from collections.abc import Iterable, Mapping

import numpy as np

from opforge.dsl import ir
from opforge.dsl.reference.embedding import Batch, forward, initial_values, update
from opforge.dsl.reference.evaluator import Array

_ROWS, _DIM = 3, 4
_STEPS = (1, 2, 10, 1000)
_PROBES = ((0.15, 0.7), (1.5, 3.0))  # The least value of a parameter, and the range above it.
_ROUNDING = 2e-5  # What rewording moves a fingerprint by, since constants are f32.


def signature(op: ir.Embedding, params: Mapping[str, float]) -> list[float]:
    """Each step's output, and at the end the table."""
    seen, _ = _trained(op, params, initial_values(op, params))
    return [float(value) for array in seen for value in array.flat]


def fingerprint(op: ir.Embedding, names: Iterable[str]) -> float:
    """One number for the outputs, the table and its state, whatever the parameters are set to.

    Those of `names` get values at which no term vanishes, and the others their defaults.
    """
    states = op.optimizer.states if op.optimizer else ()
    starts = {state.name: 0 if state.dtype.is_integer else 0.25 for state in states}
    wanted = {*names, *(param.name for param in op.params if param.default is None)}
    shares = {p.name: crc32(p.name.encode()) / 2**32 for p in op.params if p.name in wanted}
    arrays: list[Array] = []
    for least, span in _PROBES:
        params = {name: least + span * share for name, share in shares.items()}
        seen, kept = _trained(op, params, starts)
        arrays += seen + kept
    values = np.nan_to_num(np.concatenate(arrays, axis=None), nan=0.5, posinf=1e30, neginf=-1e30)
    return float(np.arcsinh(values) @ _varied(len(values), 0))


def same_fingerprint(one: float, other: float) -> bool:
    return abs(one - other) <= _ROUNDING


def _trained(
    op: ir.Embedding, params: Mapping[str, float], starts: Mapping[str, float]
) -> tuple[list[Array], list[Array]]:
    """The outputs and the table; and the states and globals, in the order of their names."""
    batch = Batch(np.array([0, 2, 2, 1]), np.array([0, 3, 4]), [0], [2], 1 + _varied(4, 0) / 4)
    tables, totals, seen = [_varied(_ROWS * _DIM, 0).reshape(_ROWS, _DIM)], dict[str, float](), []
    states = {
        state.name: [np.full(state.shape(_ROWS, _DIM), starts[state.name])]
        for state in (op.optimizer.states if op.optimizer else ())
    }
    for step in _STEPS:
        (output,) = forward(op, tables, states, batch, params, step, totals)
        seen.append(output)
        if op.optimizer:
            grads = [_varied(output.size, step).reshape(output.shape)]
            tables, states, totals = update(op, tables, states, batch, grads, params, step, totals)
    kept = {**states, **totals}
    return seen + tables, [np.asarray(kept[name], np.float64) for name in sorted(kept)]


def _varied(count: int, phase: int) -> Array:
    return np.asarray(2 * np.sin(phase + np.arange(1, count + 1) ** 2))
