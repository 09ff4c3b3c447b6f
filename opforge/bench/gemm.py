"""Times one GEMM beside its peers: graph replays in shuffled order, with weights out of L2."""

import random
import statistics
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import cache
from typing import Any

import numpy as np

from opforge.api.gemm import GemmOp
from opforge.api.gemm_launch import shape_of
from opforge.api.spec import load
from opforge.bench import gemm_peers
from opforge.bench.result import Result
from opforge.bench.timing import copy_rate
from opforge.dsl import reference
from opforge.dsl.dtypes import BF16, E4M3
from opforge.errors import ArgumentError, DeviceError

MODES = {
    "row-fast": ("std.gemm", {"accumulation": "fast"}),
    "row-precise": ("std.gemm", {"accumulation": "precise"}),
    "block": ("std.gemm_block", {"transposed_scales": "true"}),  # As both peers take them.
    "tensor": ("std.gemm_tensor", {"accumulation": "fast"}),
}
_ROTATED_BYTES = 200_000_000  # Of copies of the weights: four times an H100's L2.
_MOST_COPIES = 256
_ROUNDS, _WARM_ROUNDS = 25, 5
_CHECKED_ROWS, _CHECKED_COLUMNS = 64, 256
_MOST_ERROR = 0.01  # Relative, in norm. Rounding to bf16 alone gives 0.0017.
_DRAWN = 16_777_259  # A prime number of random codes, repeated, so that no two rows are alike.
_PEAK_FLOPS_PER_MS = {"sm_90": 1979e9}  # Dense FP8, from the data sheet of the H100 SXM.


def measure(name: str, shape: Sequence[int], mode: str = "row-fast") -> Result:
    """`shape` is M, N and K. A peer that refuses the shape is left out, and named in `extra`."""
    if mode not in MODES:
        raise ArgumentError(f"there is no GEMM mode {mode!r}; choose one of {', '.join(MODES)}")
    if len(shape) != 3 or min(shape) < 1:
        raise ArgumentError(f"{name} has the shape {shape}; expected positive M, N and K")
    op, (m, n, k) = _op(mode), shape
    target = op._device.target
    import cupy

    rng = np.random.default_rng(0)
    host = {"a": _operand(m, k, 0), "w": _operand(n, k, 1)}
    for tensor in op._ir.inputs[2:]:
        host[tensor.name] = np.asarray(rng.random(shape_of(tensor, (m, n, k))), np.float32)
    a, w, sa, sw = (cupy.asarray(array) for array in host.values())
    weights = [w.copy() for _ in range(min(max(4, _ROTATED_BYTES // (n * k)), _MOST_COPIES))]
    y = cupy.empty((m, n), BF16.numpy)
    cupy.cuda.runtime.memset(y.data.ptr, 0xFF, y.nbytes)  # NaN
    error = _error(op, host, op(a, w, sa, sw, out=y).get())
    if not error < _MOST_ERROR:
        raise DeviceError(f"{name} is wrong in mode {mode}: its relative error is {error:.3g}")

    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        for copy in weights:
            op(a, copy, sa, sw, out=y)
        graph = stream.end_capture()
    replays: dict[str, Callable[[], object]] = {"opforge": graph.launch}
    refused = {}
    for peer, call in gemm_peers.peers(mode, a, sa, sw).items():
        try:
            replays[peer] = gemm_peers.record(call, weights)
        except (RuntimeError, ValueError) as refusal:
            refused[peer] = str(refusal).partition("\n")[0]
    times = {who: ms / len(weights) for who, ms in _race(replays).items()}

    ms, flops = times.pop("opforge"), 2 * m * n * k
    memory_ms = (m * k + n * k + 2 * m * n) / copy_rate()
    floor_ms = max(memory_ms, flops / _PEAK_FLOPS_PER_MS.get(target.name, np.inf))
    layout = op._runner.plan((m, n, k)).layouts[0]
    extra = {"shape": [m, n, k], "mode": mode, "tflops": flops / ms / 1e9, "error": error}
    extra |= {"schedule": asdict(layout.tiling), "dependent_launch": layout.wgmma}
    return Result(name, ms, floor_ms, times, extra | ({"refused": refused} if refused else {}))


@cache
def _op(mode: str) -> GemmOp:
    spec, variant = MODES[mode]
    op: GemmOp = load(spec, emulate=False).op(**variant)
    return op


@cache
def _codes(seed: int) -> np.ndarray[Any, Any]:
    values = np.random.default_rng(seed).standard_normal(_DRAWN, np.float32) * 100
    return np.clip(values, -E4M3.largest, E4M3.largest).astype(E4M3.numpy).view(np.uint8)


def _operand(rows: int, k: int, seed: int) -> np.ndarray[Any, Any]:
    return np.resize(_codes(seed), (rows, k))


def _error(op: GemmOp, host: dict[str, Any], y: np.ndarray[Any, Any]) -> float:
    """Of rows from all over, by the first and the last columns. NaN if anything is unwritten."""
    if (y.view(np.uint16) & 0x7FFF).max() > 0x7F80:
        return np.nan
    m, n = y.shape
    rows = np.unique(np.linspace(0, m - 1, _CHECKED_ROWS).astype(int))
    worst = 0.0
    for first in {0, (n - 1) // _CHECKED_COLUMNS * _CHECKED_COLUMNS}:
        end, part = first + _CHECKED_COLUMNS, {}
        for tensor in op._ir.inputs:
            array = host[tensor.name]
            for axis, index in enumerate(tensor.indices):
                columns = np.arange(first // index.block, -(-min(end, n) // index.block))
                if index.name != "k":
                    array = array.take(rows if index.name == "m" else columns, axis)
            part[tensor.name] = array.view(tensor.dtype.numpy)
        exact = reference.gemm(op._ir, part, {})["y"]
        difference = y[rows, first:end].astype(np.float64) - exact
        worst = max(worst, float(np.linalg.norm(difference) / np.linalg.norm(exact)))
    return worst


def _race(replays: dict[str, Callable[[], object]]) -> dict[str, float]:
    """Median times. Clocks follow the power that the last kernel drew, so the order varies."""
    import cupy

    marks: dict[str, list[Any]] = {who: [] for who in replays}
    cupy.cuda.Device().synchronize()
    for _ in range(_ROUNDS):
        for who in random.sample(list(replays), len(replays)):
            start, end = cupy.cuda.Event(), cupy.cuda.Event()
            start.record()
            replays[who]()
            end.record()
            marks[who].append((start, end))
    cupy.cuda.Device().synchronize()
    return {
        who: statistics.median(cupy.cuda.get_elapsed_time(*pair) for pair in pairs[_WARM_ROUNDS:])
        for who, pairs in marks.items()
    }
