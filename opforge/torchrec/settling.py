"""Writes what a spec's `read` gives into the weights, since those are all that a server gets.

The state that `read` uses must then be reset, so that training goes on as if nothing had happened.
A spec does not say how, so the usual ways are tried on the reference.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
import torch

from opforge.dsl import ir, nodes
from opforge.dsl.dtypes import DTYPES
from opforge.dsl.reference.embedding import Batch, forward, initial_values, update
from opforge.errors import ArgumentError
from opforge.torch.lookups import Lookups
from opforge.torch.tables import Tables

_MOST_STATES = 3
_ROWS, _DIM = 6, 4
_STEPS = (1, 2, 3, 6, 7, 30, 100, 101, 10**3, 10**4, 10**5, 10**6, 10**7, 10**7 + 1)
_ROWS_AT_ONCE = 2**22


def settling_op(op: ir.Embedding, params: Mapping[str, float]) -> ir.Embedding:
    """One whose update of a row settles it, whatever the gradient."""
    assert op.optimizer and op.optimizer.read
    read, loc = op.optimizer.read, op.optimizer.read.result.loc
    inputs, initials = ir.inputs_of(read), initial_values(op, params)
    states = tuple(state for state in op.optimizer.states if state.name in inputs)
    if len(states) <= _MOST_STATES and not any(a.name in inputs for a in op.optimizer.aggregates):
        lookup = replace(
            op,
            pooled=True,
            coef=ir.Formula((), nodes.const(1.0, loc)),
            pooling=None,
            upstream=None,
            output=DTYPES["f32"],
        )
        unbroken = _probed(lookup, None, params)
        for resets in product(*[_resets(state, initials[state.name], loc) for state in states]):
            equations = (*read.equations, ir.Equation("w'", (ir.D,), read.result, loc), *resets)
            optimizer = ir.Optimizer(op.optimizer.name, states, (), equations, None)
            found = replace(lookup, name=f"settle_{op.name}", optimizer=optimizer)
            seen = _probed(lookup, found, params)
            if np.allclose(seen, unbroken, rtol=1e-6, atol=1e-9, equal_nan=True):
                return found
    raise ArgumentError(
        f"TorchRec saves and serves the stored weights, and {op.name}'s `read` cannot be written "
        "into them without changing its training. Use a `read` that catches up on missed steps, "
        "such as a decay with no lower bound; or use opforge.torch.EmbeddingTables"
    )


@torch.no_grad()
def settle(module: Any) -> None:
    """All rows of a drop-in module. Its step stays as it is."""
    module.flush()
    core, found = module._tables, settling_op(module._op, module._numbers)
    op, places = replace(core.op_for(False), _resolve=lambda _: found), core.places["w"]
    tables = [
        replace(t, frozen=not place, placement="device" if t.placement == "device" else "host")
        for t, place in zip(core.tables, places, strict=True)
    ]
    once = Tables(
        lambda _: op,
        *(tables, range(len(tables)), True, core.places, core.on_device, module._numbers),
        seed=core.seed ^ 1,  # Or the next update would round as this does.
    )
    once.on_host, once.counts_writes = core.on_host, False
    step, *stored = module._stored()
    zeros = stored[0].new_zeros(1, sum(table.dim for table in tables))
    for number, place in enumerate(places):
        for first in range(0, place.shape[0] if place else 0, _ROWS_AT_ONCE):
            ids = torch.arange(
                first, min(first + _ROWS_AT_ONCE, place.shape[0]), device=step.device
            )
            offsets = (torch.arange(len(tables) + 1, device=step.device) > number) * len(ids)
            own = step.clone()
            once.update([own, *stored], Lookups(ids, offsets, None, None), zeros, own)
    if step.is_cuda:
        torch.cuda.current_stream(step.device).synchronize()


def _resets(state: ir.Storage, initial: float, loc: ir.Loc) -> Iterator[ir.Equation]:
    """To a step, in the trained rows or in all; to its first value; or not at all."""
    whole, step = state.dtype.is_integer, ir.Ref("int", nodes.NOWHERE, loc, "step")
    stored = ir.Ref("int" if whole else "real", nodes.NOWHERE, loc, state.name)
    first = nodes.const(int(initial) if whole else float(initial), loc)
    steps: list[ir.Expr] = [nodes.call("-", loc, step, nodes.const(1, loc)), step]
    steps = steps if whole else [*map(nodes.as_real, steps)]
    untouched = nodes.call("==", loc, stored, first)
    for value in (
        *[nodes.call("if", loc, untouched, stored, s) for s in steps],
        *steps,
        first,
        stored,
    ):
        yield ir.Equation(f"{state.name}'", (), value, loc)


def _probed(op: ir.Embedding, settling: ir.Embedding | None, params: Mapping[str, float]) -> Any:
    """The rows before each step of a short run, as lookups see them and once they are settled."""
    draw = np.random.default_rng(0)
    tables, totals, seen = [draw.normal(size=(_ROWS, _DIM))], dict[str, float](), []
    assert op.optimizer
    states = {
        state.name: [np.full(state.shape(_ROWS, _DIM), first)]
        for state, first in zip(
            op.optimizer.states, initial_values(op, params).values(), strict=True
        )
    }
    every = _each(np.arange(_ROWS))
    for step in _STEPS:
        if settling:
            zeros = [np.zeros((_ROWS, _DIM))]
            tables, changed, _ = update(settling, tables, states, every, zeros, params, step, {})
            states |= changed
            seen.append(tables[0])
        (looked_up,) = forward(op, tables, states, every, params, step, totals)
        seen += [looked_up] * (1 if settling else 2)
        batch, grads = _each(draw.choice(_ROWS - 1, 2)), [draw.normal(size=(2, _DIM))]
        tables, states, totals = update(op, tables, states, batch, grads, params, step, totals)
    return np.array(seen)


def _each(rows: Any) -> Batch:
    return Batch(rows, np.arange(len(rows) + 1), [0], [len(rows)])
