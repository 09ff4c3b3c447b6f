"""Times SwiGLU with FP8 block-scaled output beside a peer's GEMM and a compiled epilogue."""

from collections.abc import Sequence
from dataclasses import asdict
from functools import cache
from typing import Any

import numpy as np

from opforge.api.gemm import GemmOp
from opforge.api.spec import load
from opforge.bench import gemm_peers
from opforge.bench.gemm_race import e4m3, floor, operand, race, relative_error, require, rotated
from opforge.bench.result import Result
from opforge.dsl import reference
from opforge.lowering.gemm.sizes import Sizes

_CHECKED_ROWS, _BLOCK = 32, 128


def measure(name: str, shape: Sequence[int]) -> Result:
    """Each of the two weights is N by K."""
    op, (m, n, k) = _op(), shape
    import cupy

    rng, unit = np.random.default_rng(0), np.float32(0.02 * k**-0.25)  # Gates come out near 1.
    host_a, host_w = operand(m, k, 0), operand(2 * n, k, 1)
    host_sa, host_sw = (unit * rng.random(size, np.float32) for size in (m, 2 * n))
    a, w, sa, sw = map(cupy.asarray, (host_a, host_w, host_sa, host_sw))

    def call(w: Any, out: Any = None) -> Any:
        return op(a, w[:n], w[n:], sa, sw[:n], sw[n:], out=out)

    out, rows, columns = call(w), slice(-_CHECKED_ROWS, None), min(n, _BLOCK)
    part = {"a": host_a[rows].view(e4m3().numpy), "sa": host_sa[rows]}
    for half, first in (("g", 0), ("u", n)):
        part[f"w{half}"] = host_w[first : first + columns].view(e4m3().numpy)
        part[f"s{half}"] = host_sw[first : first + columns]
    exact = reference.outputs(op._ir, part, {})
    y, sy = (array[rows].get() for array in out)
    got = y[:, :columns].view(e4m3().numpy).astype(float) * sy[:, :1]
    require(name, relative_error(got, exact["y"] * exact["sy"]), 0.05)  # Rounding gives 0.025.

    rivals = gemm_peers.swiglu_peers(a, sa, sw)
    ms, times, refused = race(lambda copy: call(copy, out), rivals, rotated(w))
    flops, schedule = 4 * m * n * k, asdict(op._planner.plan(Sizes(m, n, k)).layouts[0].tiling)
    extra = {"shape": [m, n, k], "tflops": flops / ms / 1e9, "schedule": schedule}
    return Result(name, ms, floor(op, flops, m * k + 2 * n * k + m * n), times, extra | refused)


@cache
def _op() -> GemmOp:
    op: GemmOp = load("std.swiglu", emulate=False).op(accumulation="fast")
    return op
