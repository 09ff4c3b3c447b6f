"""One embedding workload: checked, then timed beside FBGEMM on the same arrays."""

import gc
from typing import Any

import numpy as np

from opforge.api.embedding import Table
from opforge.api.parameters import placeholders
from opforge.api.spec import load
from opforge.api.table_group import TableGroup
from opforge.bench import fbgemm_tables
from opforge.bench.result import Result
from opforge.bench.spot_check import spot_check
from opforge.bench.timing import (
    Timing,
    Work,
    copy_rate,
    elapsed,
    elapsed_ms,
    kernel_time,
    torch_has_gpu,
)
from opforge.bench.workloads import Array, EmbeddingCase, draw_batch
from opforge.dsl.loader import standard_specs
from opforge.errors import OpforgeError

BATCHES = 3  # Used in turn, so that a step does not find its rows in the cache.
_ID_TYPES = (np.int64, np.int32)


def measure(name: str, case: EmbeddingCase) -> Result:
    """`ms` is backward with its sort. Each figure is the better of int32 and int64 ids."""
    import cupy

    drawn = [draw_batch(case, seed) for seed in range(BATCHES)]
    group = make_group(case)
    inputs = device_batches(case, drawn)
    outputs = [group.forward(*batch) for batch in inputs[0]]
    grads = [cupy.random.standard_normal(out.shape, "f").astype(out.dtype) for out in outputs]
    for batches in inputs:
        if wrong := [c for c in spot_check(group, batches[0], grads[0]) if not c.ok]:
            raise OpforgeError(f"{name} gives wrong results, so it is not timed: {wrong[0]}")
    if torch_has_gpu():  # Launches stay slower once the profiler has run, so it runs for both.
        kernel_time(_calls(group, inputs[0], outputs, grads)[0], 1, 1)
    ours = _best([_time(*_calls(group, batches, outputs, grads)) for batches in inputs])
    presorted = [_elapsed(_calls(group, b, outputs, grads, presort=True)[1]) for b in inputs]
    floor_bytes = backward_bytes(group, drawn[0][0], grads[0].nbytes)
    extra = {
        "spread": ours["backward"].spread,
        **ours["forward"].named("forward"),
        **ours["step"].named("step_elapsed"),
        "presorted_step_elapsed_ms": min(presorted).ms,
        "floor_bytes": floor_bytes,
        "lookups": int(drawn[0][1][-1]),
        "workspace_bytes": group.workspace_bytes(int(drawn[0][1][-1]), case.batch),
    }
    del group, outputs
    release()
    peers = {}
    if torch_has_gpu() and fbgemm_tables.can_run(case):
        module = fbgemm_tables.build(case)
        peer = _best([_time(*fbgemm_tables.calls(module, batches, grads)) for batches in inputs])
        peers["fbgemm"] = peer["backward"].ms
        extra |= {"peer_spread": peer["backward"].spread} | peer["forward"].named("peer_forward")
        extra |= peer["step"].named("peer_step_elapsed")
        del module
        release()
        fbgemm_tables.release()
    return Result(name, ours["backward"].ms, floor_bytes / copy_rate(), peers, extra)


def device_batches(case: EmbeddingCase, drawn: list[Any]) -> list[list[Any]]:
    """With int64 ids, and again with int32."""
    import cupy

    weights = [cupy.random.random(int(o[-1]), "f") if case.weighted else None for _, o in drawn]
    return [
        [
            (cupy.asarray(np.concatenate(ids, dtype=kind)), cupy.asarray(offsets.astype(kind)), w)
            for (ids, offsets), w in zip(drawn, weights, strict=True)
        ]
        for kind in _ID_TYPES
    ]


def clock() -> str:
    return (
        "summed kernel time" if torch_has_gpu() else "elapsed time (PyTorch's profiler is absent)"
    )


def make_group(case: EmbeddingCase, cache_bytes: int | None = None) -> TableGroup:
    """`optimizer` is the name of a standard one, or a spec's path."""
    standard = f"std.{case.optimizer}"
    spec = load(standard if standard in standard_specs() else case.optimizer, emulate=False)
    axes = {axis for op in spec.ops.values() for axis in op}
    wanted = {
        "wt": case.weights,
        "output_type": case.output,
        "pooling": case.pooling,
        "weighted": case.weighted,
        "cache": case.cache or "like_table",
    }
    plain = {
        "wt": "f32",
        "output_type": "f32",
        "pooling": "sum",
        "weighted": False,
        "cache": "like_table",
    }
    op = spec.op(**{a: value for a, value in wanted.items() if a in axes or value != plain[a]})
    tables = [
        Table(*size, placement=case.placement) for size in zip(case.rows, case.dim, strict=True)
    ]
    group: TableGroup = op.tables(tables, cache_bytes=cache_bytes, parameters=placeholders(op._ir))
    return group


def _calls(
    group: TableGroup,
    batches: list[Any],
    outputs: list[Any],
    grads: list[Any],
    presort: bool = False,
) -> tuple[Work, Work]:
    weight_grads = [None if batch[2] is None else batch[2].copy() for batch in batches]

    def forward(repeat: int) -> None:
        group.forward(*batches[repeat % BATCHES], out=outputs[repeat % BATCHES], presort=presort)

    def step(repeat: int) -> None:
        forward(repeat)
        if (out := weight_grads[repeat % BATCHES]) is not None:
            group.sample_weight_gradient(grads[repeat % BATCHES], out=out)
        group.backward(grads[repeat % BATCHES])

    return forward, step


def _elapsed(step: Work) -> Timing:
    step(0)
    first = elapsed_ms(lambda _: step(1), 1, 1)
    if first > 100:
        return Timing(first) if first > 1000 else elapsed(step, 1, 3)
    turns = 1 if first > 20 else 2 if first > 2 else 9
    return elapsed(step, BATCHES * turns, 5 if turns > 1 else 3)


def _time(forward: Work, step: Work) -> dict[str, Timing]:
    waited = _elapsed(step)
    if torch_has_gpu():
        repeats, rounds = (1, 1) if waited.ms > 100 else (1 if waited.ms > 20 else BATCHES, 3)
        whole, alone = (kernel_time(work, repeats, rounds) for work in (step, forward))
    else:
        whole, alone = waited, _elapsed(forward)
    return {"forward": alone, "backward": whole - alone, "step": waited}


def _best(timings: list[dict[str, Timing]]) -> dict[str, Timing]:
    return {key: min(timing[key] for timing in timings) for key in timings[0]}


def backward_bytes(group: TableGroup, ids: list[Array], grad_bytes: int) -> int:
    """Each touched row and its state read and written once; the gradient and ids read once."""
    total = grad_bytes + sum(map(len, ids)) * (16 if group._plan.weighted else 8)
    for number, table_ids in enumerate(ids):
        stored = [arrays[number] for arrays in (group.weights, *group.state.values())]
        touched = np.count_nonzero(np.bincount(table_ids))
        total += 2 * int(touched) * sum(array.nbytes // len(array) for array in stored)
    return total


def release() -> None:
    import cupy

    gc.collect()
    cupy.get_default_memory_pool().free_all_blocks()
